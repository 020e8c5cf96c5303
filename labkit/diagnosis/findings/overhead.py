"""Findings about operators that are too many and too small."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator

from labkit.core.frames import Line
from labkit.diagnosis.accounting import SMALL_S
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.dataflow import LARGE_BYTES
from labkit.diagnosis.findings.case import Case, costliest, grouped, seconds_of
from labkit.diagnosis.findings.hints import library_hint
from labkit.diagnosis.operators import family_of, is_heavy
from labkit.diagnosis.result import WORTH_TELLING, Finding
from labkit.edits.settings import FUSED
from labkit.graphs.attribution import folded_names
from labkit.recording.sources import is_recurrence
from labkit.units import format_bytes, format_seconds, plural

MANY_TURNS, FULL_BATCH = 16, 8
_READS_A_VALUE = ("item", "is_nonzero", "_local_scalar_dense")
_BATCH_THE_LOOP = (
    "Such small operators cost more to call than to run. Replace the loop with operators on the whole batch, "
    "or use `torch.vmap`. For a list of parameters, use the `torch._foreach_*` operators."
)
_READ_ONCE = (
    "Work on the whole tensor, as in `(a == b).sum()`, and call `.item()` or `.tolist()` once at the end."
)
_SLICE_ONCE = (
    "Take all the slices with one tensor of indices, as in `data[starts[:, None] + torch.arange(n)]`."
)


def _operators(costs: list[Cost]) -> tuple[float, float]:
    """How many run in a step, and the seconds of an average one."""
    calls = sum(cost.use.calls for cost in costs)
    return sum(c.calls for c in costs if c.operator), sum(c.use.seconds for c in costs) / max(calls, 1)


def _rows(costs: list[Cost]) -> int:
    """The most examples that any of these layers was given at once. 0 if there is no layer."""
    shapes = [(c.operator, c.use.inputs[0].shape) for c in costs if is_heavy(c.operator) and c.use.inputs]
    return max(
        (math.prod(s[:-1] if family_of(name) == "product" else s[:-1][:1]) for name, s in shapes), default=0
    )


def _driver(cost: Cost, case: Case) -> tuple[Line, ast.AST] | None:
    """The innermost of the user's lines that is in a loop, with that loop."""
    return next(
        ((line, loop) for line in reversed(cost.place.lines) if (loop := case.sources.loop_around(line))),
        None,
    )


def _reads_only_to_slice(case: Case, line: Line, costs: list[Cost]) -> bool:
    """As in `data[i : i + n]`, where `i` is a tensor."""
    is_asked_for = case.sources.names_on(line) & {"item", "float", "int", "bool"}
    return not is_asked_for and any(cost.operator == "slice" for cost in costs)


def small_operators_in_a_loop(case: Case) -> Iterator[Finding]:
    drivers = {
        cost: found for cost in case.costs if cost.phase != "optimizer" and (found := _driver(cost, case))
    }
    for loop, all_in_it in grouped(drivers, lambda c: drivers[c][1]).items():
        # The loop over the steps holds every line, but only some of them run many times in one step.
        repeated = {c.place for c in all_in_it if c.calls >= MANY_TURNS and (c.operator or c.node)}
        # One call of a layer such as `nn.RNN` makes many nodes, in a loop that is not the user's.
        called_once = {c.place for c in all_in_it if is_heavy(c.operator) and c.calls < MANY_TURNS}
        repeated -= called_once - {c.place for c in all_in_it if c.operator and c.calls >= MANY_TURNS}
        costs = [
            c
            for c in all_in_it
            if c.place in repeated and not (c.phase == "data" and c.line == drivers[c][0])
        ]
        if _rows(costs) >= FULL_BATCH:  # a loop that gives a model whole batches, as a validation does
            costs = [c for c in costs if not c.place.in_layer or drivers[c][0] != c.place.site]
        count, each = _operators(costs)
        has_layers = any(is_heavy(cost.operator) for cost in costs)
        if not count or each > SMALL_S or (has_layers and is_recurrence(loop)):
            continue
        if all(cost.phase == "data" for cost in costs) or library_hint(costs):
            continue  # the loop is a library's, such as the DataLoader's or the one that prints a tensor
        # A loop over a model is mended at the loop. One over a helper may be mended inside the helper.
        line, own = next(iter(grouped(costs, lambda c: c.line).items()))
        if has_layers or seconds_of(own) <= seconds_of(costs) / 2:
            line = costliest(costs, lambda c: drivers[c][0])
        fix, evidence = (
            _BATCH_THE_LOOP,
            f"It runs {count:,.0f} operators a step, of {format_seconds(each)} each.",
        )
        reads = sum(cost.calls for cost in costs if cost.operator in _READS_A_VALUE)
        if reads >= max(MANY_TURNS, count / 10):
            evidence += f" {reads:,.0f} of them turn a tensor into a Python number."
            fix = _SLICE_ONCE if _reads_only_to_slice(case, line, costs) else _READ_ONCE
        yield case.claim(costs, "loop over elements", line, evidence, fix)


def tiny_batches(case: Case) -> Iterator[Finding]:
    places = grouped(case.where(lambda c: c.phase in ("forward", "backward", "optimizer")), lambda c: c.place)
    # A place that takes longer than its operators explain has some other trouble.
    allowed = {place: 5 * SMALL_S * case.steps * (1 + _operators(own)[0]) for place, own in places.items()}
    costs = [cost for place, own in places.items() if seconds_of(own) <= allowed[place] for cost in own]
    layers = [cost for cost in costs if cost.place.module]
    count, each = _operators(costs)
    if (
        _rows(layers) in (1, 2)
        and each < SMALL_S
        and not case.where(lambda c: c.calls >= MANY_TURNS and c.node)
    ):
        sites = [cost.place.site for cost in layers if cost.place.site]
        named = case.lines_matching(r"batch_size=[12]|(.*\.)?DataLoader\(\w+(, (?!batch_)\w+=[^,]*)*\)")
        yield case.claim(
            costs,
            "tiny batches",
            next(iter(named + sites), None) or costliest(costs, lambda c: c.line),
            f"The model gets {plural(_rows(layers), 'example')} at a time. Its {count:,.0f} operators take "
            f"{format_seconds(each)} each, so the time goes to calling them.",
            "Use batches of 32 examples or more. In training, raise the learning rate to match.",
        )


def attention_by_hand(case: Case) -> Iterator[Finding]:
    def is_on_scores(cost: Cost) -> bool:
        shape = cost.use.inputs[0].shape if cost.use.inputs else ()
        return len(shape) >= 3 and shape[-1] == shape[-2] and cost.use.inputs[0].nbytes >= 4 * LARGE_BYTES

    if softmax := case.where(lambda c: c.operator == "softmax" and is_on_scores(c)):
        scores = softmax[0].use.inputs[0]
        direct = case.where(lambda c: is_on_scores(c) and family_of(c.operator) != "product")
        places = {cost.place for cost in direct}
        costs = direct + case.where(
            lambda c: c.node and c.place in places and not re.search(r"mm|View", c.node, re.I)
        )
        yield case.claim(
            costs,
            "attention by hand",
            costliest(softmax, lambda c: c.line),
            f"It writes out the attention scores, of shape {list(scores.shape)} "
            f"({format_bytes(scores.nbytes)}), and goes over them several times.",
            "Call `F.scaled_dot_product_attention`, which need not store the scores. "
            'In transformers, pass `attn_implementation="sdpa"`.',
        )


def pointwise_chains(case: Case) -> Iterator[Finding]:
    modules = folded_names({cost.place.module for cost in case.costs})
    candidates = case.where(lambda c: c.phase in ("forward", "backward") and c.operator)
    for (line, module), costs in grouped(candidates, lambda c: (c.line, modules[c.place.module])).items():
        first = costliest(costs, lambda c: c.place)
        passes = [
            c for c in costs if c.place == first and not c.node and family_of(c.operator) == "pointwise"
        ]
        count = sum(c.calls for c in passes if c.use.allocated >= LARGE_BYTES * c.use.calls)
        costs = [cost for cost in costs if not is_heavy(cost.operator)]
        if count >= 4 and case.share(costs) >= WORTH_TELLING:
            size = format_bytes(max(cost.use.allocated / cost.use.calls for cost in passes))
            where = f"In `{module}`, it" if first.in_layer else "It"
            yield case.claim(
                costs,
                "unfused pointwise operators",
                line,
                f"{where} runs {count:.0f} pointwise operators, and each writes another tensor of {size}.",
                "Use a built-in that does it in one pass, such as `F.gelu` or `F.layer_norm`, or let "
                "`torch.compile` fuse the chain.",
            )


def optimizer_loop(case: Case) -> Iterator[Finding]:
    costs = case.where(lambda c: c.phase == "optimizer")
    count, each = _operators(costs)
    if count >= 400 and each < SMALL_S and case.share(costs) >= 0.3:
        yield case.claim(
            costs,
            "optimizer loop",
            case.cause(r"(.*\.)?optim\.[A-Z]\w*\(.*", costs),
            f"The optimizer updates one tensor at a time: {count:,.0f} operators a step, of "
            f"{format_seconds(each)} each.",
            f"Pass {FUSED.in_words()}."
            + " If it has no fused form, pass `foreach=True`." * (case.framework != "Trainer"),
        )
