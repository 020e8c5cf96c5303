"""`advise`: trace, judge, rewrite, rehearse."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from labkit.core.call import Call, require_callable
from labkit.core.frames import locate
from labkit.core.interrupts import guarded
from labkit.core.repeats import Repeats, at_most, repeating
from labkit.core.results import TooLarge
from labkit.edits.conditions import note_mode
from labkit.edits.documents import Document, position
from labkit.edits.splicing import edited
from labkit.inplace.advising import batches
from labkit.inplace.advising.census import Census
from labkit.inplace.advising.expressions import Expression, Option
from labkit.inplace.advising.records import Trace
from labkit.inplace.advising.results import Advice, Obstacle, Refusal
from labkit.inplace.advising.rewriting import Rewrite, edits_for
from labkit.inplace.advising.runs import eagerly
from labkit.inplace.advising.tracing import trace_call
from labkit.inplace.advising.verification import Rehearsal
from labkit.internals.base import Unavailable
from labkit.internals.profiler import profiler_is_running
from labkit.memory import NoMemory

Choices = dict[Expression, Option]

MOST_OPERATORS = 50_000  # the traces take up to 10 KB and 1 ms for each

_NO_SOURCE = "its source cannot be read; define it in a file or a notebook cell"
_STALE = "its source differs from the code that ran; run the cell or import the file again"
_NO_GRAPH = (
    "No tensor required a gradient, so autograd saved nothing. If you will train this code, ask again with "
    "inputs or parameters that have requires_grad=True."
)


@guarded
def advise(fn: Callable[..., Any], *args: Any, training: bool = True, **kwargs: Any) -> Advice:
    """Find the pointwise operations of a call that can safely go in place, and why the rest cannot.

    With `training=False` the call runs under `no_grad`, and the advice holds for inference only. `fn` runs
    several times, each from the same state, which is put back afterwards. Nothing is written to disk.
    """
    require_callable(fn, "advise")
    if not isinstance(training, bool):
        raise TypeError(f"training must be True or False, and got {training!r}.")
    call = Call(fn, args, kwargs)
    with repeating(call) as repeats:
        if any(map(nn.parameter.is_lazy, repeats.tensors)):
            raise ValueError(
                f"{call.name} has lazy parameters, so its first call is unlike the later ones. "
                "Call it once yourself, then ask advise again."
            )
        advisor = _Advisor(repeats, training)
        choices = advisor.choose()
        peak = advisor.peak_bytes(choices)
        fragile = advisor.batch_cautions(choices)
    edits = [expression.edit(option, fragile.get(expression, "")) for expression, option in choices.items()]
    return Advice(
        call.name,
        training,
        tuple(sorted(edits, key=_place)),
        tuple(sorted(advisor.refusals, key=_place)),
        {new.filename: new.text for new in _versions(choices).values()},
        {expression.document.filename: expression.document.text for expression in advisor.expressions},
        (*advisor.trace.notes, *repeats.snapshot.notes()),
        peak,
        conditions=advisor.rehearsal.other_conditions,
    )


def _place(item: Any) -> tuple[str, int]:
    return item.location.filename, item.location.lineno


def _versions(choices: Choices) -> dict[Document, Document]:
    rewrites: dict[Document, dict[ast.AST, Rewrite]] = {}
    for expression, option in choices.items():
        assert isinstance(option.rewrite, Rewrite)
        rewrites.setdefault(expression.document, {})[expression.node] = option.rewrite
    return edited(edit for document, chosen in rewrites.items() for edit in edits_for(document, chosen))


def _changes_strides(expression: Expression, option: Option) -> bool:
    return any(operand.strides for operand in expression.seen(option))


def _risk(expression: Expression, option: Option) -> tuple[bool, bool]:
    """A temporary comes before a variable, which a path that was not traced is more likely to need."""
    return _changes_strides(expression, option), isinstance(option.target, ast.Name)


class _Advisor:
    def __init__(self, repeats: Repeats, training: bool) -> None:
        self.repeats, self.training = repeats, training
        self.refusals: list[Refusal] = []
        self.veto: Obstacle | None = None
        self.modes: set[bool] = set()  # of the modules that run
        self.trace = self._first_trace()
        self.expressions = self._find_expressions()
        self.rehearsal = Rehearsal(repeats, training, self.trace)
        if training and self.expressions and not self.trace.recorded_graph:
            self.trace.notes[_NO_GRAPH] = None

    def _first_trace(self) -> Trace:
        with eagerly(self.training), at_most(MOST_OPERATORS, "advise"):
            self.repeats.learn(also=functools.partial(note_mode, self.modes))
        try:
            with eagerly(self.training):
                return trace_call(self.repeats)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
        self.veto = Obstacle("opaque", "a torch.func transform hides what is saved for backward")
        with eagerly(self.training):
            return trace_call(self.repeats, watch_saving=False)

    def _find_expressions(self) -> list[Expression]:
        load = functools.cache(Document.load)
        expressions: dict[ast.AST, Expression] = {}
        for (filename, code, offset), runs in self.trace.runs.items():
            document = load(filename)
            if document is None or document.index_of(code) is None:
                obstacle = Obstacle("opaque", _STALE if document else _NO_SOURCE)
                self.trace.notes[f"No edits for {code.co_qualname}: {obstacle}."] = None
            elif node := document.node_at(code, offset):
                expressions.setdefault(node, Expression(document, node)).runs += runs
                continue
            else:
                obstacle = Obstacle("form", "it is not an expression that can be rewritten")
            location = locate(filename, position(code, offset)[0] or code.co_firstlineno)
            self.refusals.append(Refusal(location, runs[0].name, (obstacle,)))
        return list(expressions.values())

    def _take_census(self, expressions: list[Expression]) -> Census:
        census = Census()
        operands = {expression.operands[0] for expression in expressions}
        documents = dict.fromkeys(expression.document for expression in expressions)
        self.rehearsal.run_original({d: census.instrument(d, operands) for d in documents})
        if error := self.rehearsal.backward_error:
            self.veto = Obstacle("rehearsal", "backward fails in a rehearsal even without any edit")
            self.trace.notes[f"Backward raised {error}. For an in-place error, blame finds the line."] = None
        return census

    def _safe_options(self) -> dict[Expression, list[Option]]:
        """For each expression, the operands that the rules allow, the least risky first."""
        candidates = []
        for expression in self.expressions:
            if objection := self.veto or expression.objection():
                self.refusals.append(expression.refusal(objection))
            else:
                candidates.append(expression)
        if not candidates:
            return {}
        census, safe = self._take_census(candidates), {}
        for expression in candidates:
            options = expression.options(census.types[expression.operands[0]])
            if isinstance(options, Obstacle):
                self.refusals.append(expression.refusal(options))
                continue
            obstacles = [expression.obstacle(option) or self.veto for option in options]
            if allowed := [option for option, found in zip(options, obstacles, strict=True) if not found]:
                safe[expression] = sorted(allowed, key=functools.partial(_risk, expression))
            else:
                self.refusals.append(expression.refusal(*filter(None, obstacles)))
        return safe

    def _rehearse(self, kept: Choices, added: Choices) -> Obstacle | None:
        return self.rehearsal.objection(
            _versions(kept | added), any(_changes_strides(*item) for item in added.items())
        )

    def choose(self) -> Choices:
        """The edits that pass a rehearsal together. The usual case takes one; a failure is bisected."""
        safe = self._safe_options()
        if safe:
            mixes_tensors = any(
                all(run.operands[:2]) and len(run.operands) > 1 for e in safe for run in e.runs
            )
            self.rehearsal.run_original_otherwise(self.modes, with_other_dtypes=mixes_tensors)
        kept: Choices = {}
        pending = [list(safe)] if safe else []
        while pending:
            batch = pending.pop()
            added = {expression: safe[expression][0] for expression in batch}
            obstacle = self._rehearse(kept, added)
            if obstacle is None:
                kept |= added
            elif len(batch) == len(safe) and (unsteady := self.rehearsal.unsteadiness()):
                self.refusals += [expression.refusal(unsteady) for expression in batch]
            elif len(batch) > 1:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            elif others := safe[batch[0]][1:]:
                safe[batch[0]] = others
                pending.append(batch)
            else:
                self.refusals.append(batch[0].refusal(obstacle))
        return kept

    def peak_bytes(self, choices: Choices) -> tuple[int, int] | None:
        """Before and after the edits, if there are any and `footprint` can count them."""
        if not choices or profiler_is_running():
            return None
        try:
            return self.rehearsal.peak_bytes({}), self.rehearsal.peak_bytes(_versions(choices))
        except (TooLarge, Unavailable, NoMemory) as refusal:
            self.trace.notes[f"The peak was not measured. {refusal}"] = None
            return None

    def _trace_at_another_size(self) -> tuple[int, Trace] | None:
        if self.repeats.snapshot.has_streams:  # a file should not get made-up batches
            return None
        for size, call in batches.at_other_sizes(self.repeats.call):
            try:
                with eagerly(self.training):
                    return size, trace_call(self.repeats, call)
            except Exception:  # this call is ours: the user's code need not take every batch size
                continue
        return None

    def batch_cautions(self, choices: Choices) -> dict[Expression, str]:
        """For each edit that may be unsafe at another batch size, why."""
        if not choices or (other := self._trace_at_another_size()) is None:
            text = "It may hold only at this batch size: it overwrites an operand with a dimension of size 1."
            return {e: text for e, option in choices.items() if batches.may_broadcast(e, option)}
        size, trace = other
        twins = {expression.node: Expression(expression.document, expression.node) for expression in choices}
        documents = {expression.document.filename: expression.document for expression in choices}
        for (filename, code, offset), runs in trace.runs.items():
            if filename in documents and (node := documents[filename].node_at(code, offset)) in twins:
                twins[node].runs += runs
        obstacles = {e: twins[e.node].obstacle(option) for e, option in choices.items() if twins[e.node].runs}
        return {
            e: f"It depends on the batch size. With a batch of {size}, {why}."
            for e, why in obstacles.items()
            if why
        }
