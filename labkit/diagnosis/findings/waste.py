"""Findings about work that need not be done at all."""

from __future__ import annotations

import re
from collections.abc import Iterator

from labkit.diagnosis.findings.case import Case, costliest, grouped, seconds_of
from labkit.diagnosis.operators import is_heavy
from labkit.diagnosis.result import WORTH_TELLING, Finding
from labkit.graphs.attribution import folded_names
from labkit.recording.data import Marker
from labkit.units import format_bytes, listed, plural

_INDEXING = re.compile(
    r"(Select|Slice|Index|IndexSelect|Gather|IndexPut)Backward|torch::autograd::CopySlices"
)
_CURES = {
    "repeated constant work": "Compute it once, before the loop or in `__init__`, and keep the result.",
    "oversized temporary": (
        "Let one operator do the whole job without the large tensor: `cdist` for distances, a matrix product "
        "or `einsum` for a sum of products, `expand` in place of `repeat`. Or let `torch.compile` fuse it."
    ),
    "needless arithmetic": "Use `x * d` for a diagonal matrix, and `table[indices]` for a one-hot one.",
    "unused result": (
        "Select first and compute afterwards: `head(h[:, -1])` for the last position, `(a * b.T).sum(1)` for "
        "the diagonal of `a @ b`, `topk` in place of `sort`."
    ),
    "order of products": "Move the brackets, as in `a @ (b @ v)`, or call `torch.linalg.multi_dot`.",
    "growing tensor": "Append the pieces to a list, and call `torch.cat` once, after the loop.",
}


def dense_embedding(case: Case) -> Iterator[Finding]:
    for name, (rows, weight) in case.recording.dense_tables.items():
        own = case.where(lambda c: c.place.module == name)
        indices = [
            min(t.read_elements for t in c.use.inputs[:2]) * c.calls
            for c in own
            if "embedding" in c.operator and c.use.inputs
        ]
        costs = [cost for cost in own if cost.phase == "backward"]
        if not indices or not costs or rows < 20 * sum(indices):
            continue
        costs += case.where(lambda c: c.phase == "optimizer") if weight > 0.8 else []
        if case.share(costs) < 2 * WORTH_TELLING:
            continue
        made = case.lines_matching(r"(.*\.)?Embedding(Bag)?\(.*")
        made = [line for line in made if name.rpartition(".")[2] in case.sources.names_on(line)]
        yield case.claim(
            costs,
            "dense embedding gradient",
            made[0] if made else costliest(own, lambda c: c.line),
            f"A step reads {sum(indices):,.0f} of the {rows:,} rows of `{name}`, and then makes a "
            "gradient for all of them and updates them all.",
            "Pass `sparse=True` to the embedding, with an optimizer that takes it: SGD, Adagrad or "
            "SparseAdam.",
        )


def indexing_in_a_loop(case: Case) -> Iterator[Finding]:
    for line, costs in grouped(case.where(lambda c: _INDEXING.match(c.node)), lambda c: c.line).items():
        nodes = sum(cost.calls for cost in costs if not cost.operator)
        if nodes >= 16 and not costs[0].place.in_layer:
            allocated = sum(c.use.allocated * c.calls / c.use.calls for c in costs if c.operator)
            size = f" That makes {format_bytes(allocated)} a step." if allocated else ""
            yield case.claim(
                costs,
                "indexing in a loop",
                line,
                f"It indexes a tensor {nodes:,.0f} times a step. For each of them, backward makes a gradient "
                f"the size of the whole tensor.{size}",
                "Take all the pieces at once, with `unbind`, `split` or one tensor of indices. To write "
                "pieces, collect them in a list and call `torch.stack`.",
            )


def seen_in_the_dataflow(case: Case) -> Iterator[Finding]:
    remarked = case.where(lambda c: c.remark)
    # A program that repeats one calculation and does nothing else is a benchmark, and means to.
    if not case.has_model and not case.where(lambda c: is_heavy(c.operator) and not c.remark):
        remarked = [cost for cost in remarked if cost.remark and cost.remark.kind != "repeated constant work"]
    for (kind, line), costs in grouped(
        remarked, lambda c: (c.remark.kind, c.remark.line) if c.remark else ("", c.line)
    ).items():
        for place, direct in grouped(costs, lambda c: c.place).items():
            forward = [c for c in case.all_costs if c.place == place and c.operator and c.phase != "backward"]
            if 2 * seconds_of(direct) >= seconds_of(forward):  # then the rest of its time is for this too
                constant = kind == "repeated constant work"
                costs += case.where(
                    lambda c: c.place == place and (not constant if c.node else not c.operator)
                )
        remark = max(costs, key=lambda cost: cost.seconds * bool(cost.remark)).remark or costs[0].remark
        assert remark is not None
        yield case.claim(costs, kind, line, remark.evidence, _CURES[kind])


def unused_gradients(case: Case) -> Iterator[Finding]:
    unused = case.recording.unused_gradients if Marker.OPTIMIZER in case.recording.beats else {}
    if costs := case.where(lambda c: c.phase == "backward" and c.place.module in unused):
        names = list(
            dict.fromkeys(
                folded_names(set(unused))[name] for name in grouped(costs, lambda c: c.place.module)
            )
        )
        yield case.claim(
            costs,
            "unused gradients",
            costliest(costs, lambda c: c.line),
            f"Backward computes {format_bytes(sum(unused.values()))} of gradients that no optimizer applies, "
            f"for {plural(len(unused), 'module')} such as {listed([f'`{name}`' for name in names[:2]])}.",
            "Freeze those modules with `requires_grad_(False)`.",
        )


def frequent_evaluation(case: Case) -> Iterator[Finding]:
    """Calls of a model that is being trained, from a line that no backward pass follows."""
    trained = {(c.place.site, c.place.module) for c in case.all_costs if c.node}
    sites, modules = {site for site, _ in trained}, {module for _, module in trained} - {""}
    without_gradients = {call.line for call in case.recording.calls if not call.builds_a_graph}
    idle = case.where(lambda c: c.phase == "forward" and c.place.module and c.place.site not in sites)
    for site, costs in grouped(idle, lambda c: c.place.site).items():
        is_known = site in without_gradients or any(cost.inspected for cost in costs)
        is_trained = any(cost.place.module in modules for cost in costs)
        if site and is_known and is_trained and case.share(costs) >= 0.4:
            yield case.claim(
                costs,
                "frequent evaluation",
                site,
                "It runs the model that is being trained, and no backward pass follows.",
                "Evaluate less often or on fewer examples, and under `torch.no_grad()`.",
            )
