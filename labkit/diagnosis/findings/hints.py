"""What to call a costly line that fits no rule, and what to try, from what it spends its time in."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings.case import costliest
from labkit.diagnosis.places import AWAITING_WORKERS, STARTING_WORKERS
from labkit.edits.settings import PERSISTENCE
from labkit.recording.data import EARLIER_NODES


class Hint(NamedTuple):
    """`pattern` is tried on the costliest operator or library function, and then on the line's names."""

    pattern: str
    kind: str
    fix: str
    topic: str = ""  # to look its lesson up by, if that is not `kind`


_HINTS = (
    Hint(
        STARTING_WORKERS,
        "restarting workers",
        f"Pass {PERSISTENCE.in_words()}, or `num_workers=0` for data that is in memory.",
    ),
    Hint(
        AWAITING_WORKERS,
        "slow data loading",
        "Raise `num_workers`, or do less for each example.",
        "waiting for workers",
    ),
    Hint(
        EARLIER_NODES,
        "graph kept across steps",
        "Detach what is carried over, as in `h = h.detach()`, and drop `retain_graph=True`.",
    ),
    Hint(
        r"c10d.*|torch\.distributed\..*|all_reduce|barrier",
        "communication",
        "Send fewer and larger tensors, less often. A long wait can also mean that another rank is "
        "slower: see its report.",
    ),
    Hint(
        r"torch\.serialization\.save|save|savez|dump",
        "frequent saving",
        "Save less often, such as once an epoch.",
    ),
    Hint(
        r"copy\.deepcopy|deepcopy",
        "deep copy",
        "Copy less often, or make one copy and update it with `load_state_dict`.",
    ),
    Hint(
        r"collect|empty_cache",
        "forced clean-up",
        "Remove the call. A tensor is freed as soon as nothing refers to it.",
    ),
    Hint(r"sleep", "sleeping", "Remove the wait, or move it to another thread."),
    Hint(
        r".*Tensor\.__(repr|format)__",
        "printing",
        "Print less often, and print a number in place of a tensor.",
    ),
    Hint(r"print", "printing", "Print less often, such as every hundredth step."),
    Hint(
        r"pandas\..*|iloc|iterrows",
        "slow table access",
        "Convert the table to a tensor once, and index that.",
    ),
    Hint(
        r"torch\.serialization\.load|open|loads?|loadtxt|read(_\w+)?|imread",
        "reading files",
        "Read and decode once and keep the result, or let DataLoader workers do it.",
    ),
    Hint(
        r"(as_)?tensor|(Float|Long)?Tensor|tolist|array",
        "conversion",
        "Keep the data in one array or tensor. For a list of arrays, `torch.from_numpy(np.stack(arrays))`"
        " copies in bulk, where `torch.tensor(arrays)` goes number by number.",
    ),
    Hint(
        r"choice|permutation|randperm|shuffle",
        "shuffling",
        "This shuffles every index. To draw a few, use `random.sample(range(n), k)`, `torch.randint` "
        "or `np.random.default_rng().choice(n, k, replace=False)`.",
    ),
    Hint(
        r"(arg)?sort",
        "sorting",
        "Use `topk`, `max` or `kthvalue` if only some of the values are needed.",
    ),
    Hint(
        r"inverse|linalg_p?inv",
        "matrix inverse",
        "Use `torch.linalg.solve`, or invert once if the matrix does not change.",
    ),
    Hint(
        r"cat|stack|clone|contiguous|to|copy_|repeat",
        "copying",
        "Avoid the copy: use a view, convert once before the loop, or collect pieces in a list and join "
        "them once.",
    ),
    Hint(
        r"torch\.utils\.data\..*",
        "slow data loading",
        "For tensors in memory, index whole batches, as in `x[indices]`. Otherwise raise `num_workers`.",
    ),
)
_IN_DATA = Hint(
    "",
    "slow data loading",
    "Do this once, before training, or for a whole batch at a time. Failing that, raise `num_workers`.",
)


def _matching(words: Iterable[str]) -> Hint | None:
    return next((hint for hint in _HINTS for word in words if re.fullmatch(hint.pattern, word)), None)


def library_hint(costs: list[Cost]) -> Hint | None:
    """For a line that spends its time in a known library function, such as `torch.save`."""
    outside = [cost for cost in costs if not cost.operator]
    return _matching([max(outside, key=lambda cost: cost.seconds).called]) if outside else None


def name_of_the_call(costs: list[Cost]) -> str:
    """The function in which these costs, which are outside operators, spend the most time. "" for none."""
    return costliest(costs, lambda cost: cost.called or cost.call)


def _with_no_known_cure(top: Cost) -> Hint:
    """It names what takes the time, and claims no cause."""
    if top.operator:
        fix = f"No cure is known for `{top.operator}`. `xray` on this line alone says what bounds it."
        return Hint("", "costly line", fix)
    if called := top.called or top.call:
        fix = (
            f"No cure is known for `{called}`. See whether it can be given less data, or its result be kept."
        )
    else:
        fix = (
            "The time is in this line's own Python, such as a loop. Let an array or tensor operator do that."
        )
    return Hint("", "time outside operators", fix)


def hint_for(names_on_the_line: set[str], costs: list[Cost]) -> Hint:
    top = max(costs, key=lambda cost: cost.seconds)
    named = EARLIER_NODES if top.node == EARLIER_NODES else top.operator or top.call.rpartition(".")[2]
    usual = _IN_DATA if top.phase == "data" else _with_no_known_cure(top)
    return library_hint(costs) or _matching([named] if named else names_on_the_line) or usual
