"""Findings in which the model runs well, and is given work that it need not do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import mean

from labkit.core.frames import Line
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings.case import Case
from labkit.diagnosis.result import Finding
from labkit.recording.data import ModelCall
from labkit.units import format_bytes, format_share

MUCH_PADDING = 0.5
FEWEST_CONTINUATIONS, SHORTEST_PREFIX = 3, 16
ROOMY = 0.25  # of the device's memory. A step that needs less without checkpoints can do without them
LEAST_GRAPH_BYTES = 2**23


def _calls_by_line(case: Case) -> dict[Line, list[ModelCall]]:
    calls: dict[Line, list[ModelCall]] = {}
    for call in case.recording.calls:
        calls.setdefault(call.line, []).append(call)
    return calls


def _of_the_call(case: Case, line: Line) -> list[Cost]:
    return case.where(lambda cost: cost.place.site == line and cost.place.module)


def recomputation(case: Case) -> Iterator[Finding]:
    costs = case.where(lambda cost: cost.is_recomputed)
    # Without checkpoints, a step would keep at most all that the second forward pass allocates.
    saved = sum(cost.use.allocated * cost.calls / cost.use.calls for cost in costs if cost.operator)
    memory, needed = case.recording.machine.memory_bytes, case.peak_bytes + saved
    if costs and needed < ROOMY * memory:
        setting = r".*gradient_checkpointing(_enable\(.*|=True)|(.*\.)?checkpoint(_sequential)?\(.*"
        yield case.claim(
            costs,
            "needless recomputation",
            case.cause(setting, costs),
            f"Checkpointing runs the forward pass a second time during backward, to save at most "
            f"{format_bytes(saved)}. Without it the step would need about {format_bytes(needed)} of this "
            f"device's {format_bytes(memory)}.",
            "Switch checkpointing off until the model or the batch no longer fits.",
        )


def padding(case: Case) -> Iterator[Finding]:
    for line, calls in _calls_by_line(case).items():
        seen = [call.padding for call in calls if call.padding]
        if not seen or (share := mean(one.share for one in seen)) < MUCH_PADDING:
            continue
        if costs := _of_the_call(case, line):
            too_long = mean(one.in_every_row for one in seen) > share / 2
            finding = case.claim(
                costs,
                "padding",
                next(iter(case.lines_matching(r"padding='max_length'")), line) if too_long else line,
                f"In `{seen[0].argument}`, of shape {list(seen[0].shape)}, {format_share(share)} of the "
                "positions are padding, and the model computes every one of them.",
                _padding_cure(too_long, case.framework == "Trainer"),
            )
            yield replace(finding, share=share * (finding.share or 0))


def _padding_cure(too_long: bool, is_in_a_trainer: bool) -> str:
    if too_long:
        collator = " Give the Trainer a `DataCollatorWithPadding`." if is_in_a_trainer else ""
        return f"Pad each batch only to its longest row, and not to a fixed length.{collator}"
    how = "let the Trainer group them by length" if is_in_a_trainer else "sort them into buckets"
    return f"A few long rows set each batch's length. Put rows of like length together: {how}."


def _continues(earlier: ModelCall, later: ModelCall) -> bool:
    """Whether the later call got the same tokens and one more. A full window drops its first."""
    old, new = earlier.tokens, later.tokens
    if not (old and new and later.number == earlier.number + 1):
        return False
    return new.without_last in (old.whole, old.without_first) and new.whole != old.whole


def repeated_prefix(case: Case) -> Iterator[Finding]:
    for line, calls in _calls_by_line(case).items():
        lengths = [b.tokens.length for a, b in pairwise(calls) if b.tokens and _continues(a, b)]
        costs = _of_the_call(case, line)
        if len(lengths) < FEWEST_CONTINUATIONS or not costs or any(cost.node for cost in costs):
            continue
        # Only the first calls were looked at, and they are short if the prompt was.
        grows = lengths[-1] > lengths[0]
        if not grows and lengths[-1] < SHORTEST_PREFIX:
            continue
        if calls[0].is_from_transformers:
            fix = "Pass `use_cache=True` to `generate`, or give each call the `past_key_values` of the last."
        elif grows:
            fix = "Keep each layer's keys and values in a cache, and give the model only the new token."
        else:
            fix = "Cache each layer's keys and values. For a window that slides, use relative positions."
        yield case.claim(
            costs,
            "prefix computed again",
            next(iter(case.lines_matching(r".*\.use_cache|use_cache=False")), line),
            f"Each call of the model gets the tokens of the call before it and one more, {lengths[-1]:,} in "
            "all. So it computes the whole prefix again for each new token.",
            fix,
        )


def unused_graphs(case: Case) -> Iterator[Finding]:
    """A graph costs little time, so this is a finding about memory."""
    held = {line: n for done in case.recording.inspections for line, n in done.graph_bytes.items()}
    differentiated = {cost.place.site for cost in case.all_costs if cost.node}
    for line, calls in _calls_by_line(case).items():
        is_evaluation = not any(call.is_training for call in calls)
        is_unused = not case.trains or (is_evaluation and line not in differentiated)
        if is_unused and calls[0].builds_a_graph and held.get(line, 0) >= LEAST_GRAPH_BYTES:
            after_eval = " `model.eval()` does not stop that." if is_evaluation else ""
            yield replace(
                case.claim(
                    [],
                    "graph that no backward uses",
                    line,
                    f"Each call of the model builds a graph that holds {format_bytes(held[line])} for a "
                    f"backward pass, and none follows.{after_eval}",
                    "Run it under `torch.no_grad()` or `torch.inference_mode()`.",
                ),
                share=None,
            )
