"""Variables that hold more after each step, and the line that adds to each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from labkit.core.frames import Line
from labkit.diagnosis.findings.case import Case, costliest
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.result import Finding, Growth
from labkit.recording.data import Holdings
from labkit.recording.sources import Sources
from labkit.units import format_bytes

LEAST_BYTES = 2**12  # a step. A list of losses grows by less, and does no harm
MUCH_BYTES = 2**18  # a step. Less, with no graph, is most likely results that are being collected


def _rate(looks: list[tuple[int, int]]) -> float:
    """How much it gains in a step, if it still gained at the end, unlike a buffer that has filled up."""
    gains = [later[1] - earlier[1] for earlier, later in itertools.pairwise(looks)]
    if min(gains[-2:]) <= 0:
        return 0.0
    first, last = looks[-3:][0], looks[-1]
    return (last[1] - first[1]) / (last[0] - first[0])


def growth_in(
    holdings: Sequence[Holdings], sources: Sources, files: list[str], ran: set[Line]
) -> tuple[Growth, ...]:
    found = []
    for variable in dict.fromkeys(name for look in holdings for name in look.nbytes):
        # A list that has become too long to look into is judged by the looks before that.
        looks = [look for look in holdings if not any(variable.startswith(name) for name in look.unseen)]
        if len(looks) < 2:
            continue
        nbytes = _rate([(look.step, look.nbytes[variable]) for look in looks])
        nodes = _rate([(look.step, look.nodes[variable]) for look in looks])
        if nbytes >= LEAST_BYTES or nodes >= 1:
            adding = [
                line
                for name in reversed(variable.split("."))
                for line in sources.lines_adding_to(files, name)
            ]
            line = next((line for line in adding if line in ran), next(iter(adding), None))
            # Batches can be longer a few times in a row by chance. Without a line, only many looks count.
            always = all(a.nbytes[variable] < b.nbytes[variable] for a, b in itertools.pairwise(looks))
            if line or (always and len(looks) > 4):
                found.append(Growth(variable, line and sources.locate(line), nbytes, nodes))
    return tuple(sorted(found, key=lambda growth: -growth.bytes_per_step))


def weight_of(growth: Growth) -> float:
    """The share of time that ranks equal with it. Memory that runs out ends the program, so it ranks high."""
    if growth.bytes_per_step < LEAST_BYTES:
        return 0.05
    return 0.3 if growth.nodes_per_step >= 1 else 0.2


def growing_variables(growth: Growth) -> Iterator[Finding]:
    if growth.location is None:
        return
    evidence = f"`{growth.variable}` grows by {growth.rate}."
    if growth.nodes_per_step >= 1:
        yield Finding(
            "graphs kept alive",
            growth.location,
            None,
            f"{evidence} A tensor that needs a gradient holds its whole graph, and all that the graph "
            "has saved.",
            "Keep `.item()` or `.detach()` in place of the tensor, and evaluate under `torch.no_grad()`.",
            lesson_on("graphs kept alive"),
        )
    elif growth.bytes_per_step >= MUCH_BYTES:
        yield Finding(
            "growing memory",
            growth.location,
            None,
            f"{evidence} That is fine if you need all of it and it fits.",
            "Keep only what you need, such as the `argmax` in place of the logits. A slice holds its "
            "whole tensor, so `.clone()` it.",
            lesson_on("growing memory"),
        )


def growing_process(case: Case) -> Iterator[Finding]:
    """For growth that no variable's tensors, arrays or texts explain."""
    if case.process_growth <= 2 * sum(growth.bytes_per_step for growth in case.growth) or not case.all_costs:
        return
    unseen = sorted({name for look in case.recording.holdings for name in look.unseen})
    adding = [
        (n, line) for n in unseen for line in case.sources.lines_adding_to(case.files, n.split(".")[-1])
    ]
    caches = case.lines_matching(r"(functools\.)?lru_cache\((maxsize=)?None\)|functools\.cache")
    if adding:
        name, line = adding[0]
        suspect, fix = f"This line adds to `{name}`, which is too large to look into.", "Keep less in it."
    elif caches:
        line, suspect, fix = caches[0], "This cache has no limit.", "Give the cache a `maxsize`."
    else:
        line = costliest(case.all_costs, lambda cost: cost.place.lines[:1] or (cost.line,))[0]
        suspect = "None of the loop's variables holds it, so this line only marks the loop."
        fix = "Look for a library's cache or a logger that keeps what it is given. `tracemalloc` can name it."
    evidence = f"The process grows by {format_bytes(case.process_growth)} a step. {suspect}"
    yield replace(case.claim([], "growing process", line, evidence, fix), share=None)
