"""The general rule: a costly line is a finding unless its time is the model's own arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings.case import Case, costliest, grouped, seconds_of
from labkit.diagnosis.findings.hints import hint_for, name_of_the_call
from labkit.diagnosis.operators import does_the_learning, family_of
from labkit.diagnosis.places import ACTIVITIES
from labkit.diagnosis.result import Finding
from labkit.recording.data import EARLIER_NODES
from labkit.units import format_share, listed

# "light" is what a model does between its layers, such as a residual sum. It is told only when it is large.
Nature = Literal["model", "light", "other"]
LIGHT_WORTH_TELLING = 0.3
LEAST_S = 0.02  # in the whole run. Less is a handful of samples, which can fall on any line
CALL_S = 30e-6  # Python's usual part in calling an operator, with the module around it


def _nature_of_operator(cost: Cost, case: Case) -> Nature:
    if cost.phase != "forward":
        return "other"
    if does_the_learning(cost.operator):
        return "model"
    if family_of(cost.operator) == "unusual":
        return "other"
    return "light" if case.has_model else "model"


def _natures(costs: list[Cost], case: Case) -> Iterator[tuple[Cost, Nature]]:
    """For the costs of one place. Its backward and its Python have the nature of its operators."""
    everything = [
        cost for cost in case.all_costs if cost.place == costs[0].place and cost.phase != "backward"
    ]
    operators = [cost for cost in everything if cost.operator]
    by_time = sorted(operators, key=lambda cost: -cost.use.seconds)
    usual = _nature_of_operator(by_time[0], case) if operators else "model"
    if any(does_the_learning(cost.operator) for cost in operators if cost.phase == "forward"):
        usual = "model"
    for cost in costs:
        if cost.node == EARLIER_NODES or cost.elsewhere:
            yield cost, "other"
        elif cost.phase == "optimizer" or (cost.place.in_layer and cost.phase != "data"):
            yield cost, "model"
        elif cost.phase == "forward" and cost.called.startswith("torch.nn.functional."):
            yield cost, "model"  # the Python of a layer that is called as a function
        elif cost.phase == "backward":
            yield cost, usual if cost.node else "model"
        elif cost.operator:
            yield cost, _nature_of_operator(cost, case)
        elif not cost.inspected:
            looks_like_a_layer = any(
                name == "@" or does_the_learning(name) for name in case.sources.names_on(cost.line)
            )
            yield (
                cost,
                "model" if cost.phase == "forward" or (looks_like_a_layer and not case.trains) else "other",
            )
        else:
            allowed = CALL_S * case.steps * (1 + sum(c.calls for c in operators)) + seconds_of(operators) / 2
            yield cost, usual if cost.phase == "forward" and cost.seconds <= allowed else "other"


def where_the_time_is(costs: list[Cost]) -> str:
    total = seconds_of(costs) or 1
    forward = [cost for cost in costs if cost.operator and cost.phase != "backward"]
    outside = [cost for cost in costs if not cost.operator and cost.phase != "backward"]
    backward = [cost for cost in costs if cost.phase == "backward"]
    parts = {}
    if forward:
        top = max(forward, key=lambda cost: cost.seconds)
        shape = f" on shape {list(top.use.inputs[0].shape)}" if top.use.inputs else ""
        calls = f", {top.calls:,.0f} times a step" if top.calls >= 2 else ""
        parts[f"in operators, led by `{top.operator}`{shape}{calls}"] = seconds_of(forward)
    if outside:
        called = name_of_the_call(outside)
        seen = all(cost.inspected for cost in outside)
        unnamed = "in the line's own Python" if seen else "in the line's own code"
        words = f"spent {called}" if called in ACTIVITIES else f"in `{called}`" if called else unnamed
        parts[words] = seconds_of(outside)
    if backward:
        parts[f"in backward, through {costliest(backward, lambda cost: cost.node)}"] = seconds_of(backward)
    told = sorted(((t / total, text) for text, t in parts.items() if t >= 0.15 * total), reverse=True)
    shares = [f"{format_share(share)} is {text}" for share, text in told]
    return f"Of that, {listed(shares)}." if len(told) > 1 else f"The time is {told[0][1]}." if told else ""


def _evidence(costs: list[Cost]) -> str:
    elsewhere = costliest(costs, lambda cost: cost.elsewhere)
    if elsewhere.startswith("worker "):
        return f"It runs in worker processes, and the loop waits for them. {where_the_time_is(costs)}"
    thread = f"It runs on the thread `{elsewhere}`, and the loop waits for it. " if elsewhere else ""
    return thread + where_the_time_is(costs)


def costly_lines(case: Case) -> Iterator[Finding]:
    natures: dict[Cost, Nature] = {}
    for costs in grouped(case.costs, lambda cost: cost.place).values():
        natures |= _natures(costs, case)
    for line, costs in grouped(case.where(lambda c: natures[c] != "model"), lambda c: c.line).items():
        if case.share(costs) < LIGHT_WORTH_TELLING:
            costs = [cost for cost in costs if natures[cost] == "other"]
        if seconds_of(costs) >= LEAST_S:
            hint = hint_for(case.sources.names_on(line), costs)
            yield case.claim(costs, hint.kind, line, _evidence(costs), hint.fix, hint.topic)
