"""Variables that hold more after each step, and the line that adds to each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from labkit.core.frames import Line
from labkit.diagnosis import source
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.result import Finding, Growth
from labkit.diagnosis.watching.holdings import Holdings

LEAST_BYTES = 2**12  # a step. A list of losses grows by less, and does no harm
MUCH_BYTES = 2**18  # a step. Less, with no graph, is most likely results that are being collected


def _rate(looks: list[tuple[int, int]]) -> float:
    """How much it gains in a step, if it still gained at the end, unlike a buffer that has filled up."""
    gains = [later[1] - earlier[1] for earlier, later in itertools.pairwise(looks)]
    if min(gains[-2:]) <= 0:
        return 0.0
    first, last = looks[-3:][0], looks[-1]
    return (last[1] - first[1]) / (last[0] - first[0])


def growth_in(holdings: list[Holdings], files: list[str], ran: set[Line]) -> tuple[Growth, ...]:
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
                line for name in reversed(variable.split(".")) for line in source.lines_adding_to(files, name)
            ]
            line = next((line for line in adding if line in ran), next(iter(adding), None))
            # Batches can be longer a few times in a row by chance. Without a line, only many looks count.
            always = all(a.nbytes[variable] < b.nbytes[variable] for a, b in itertools.pairwise(looks))
            if line or (always and len(looks) > 4):
                found.append(Growth(variable, line and line.location, nbytes, nodes))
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
