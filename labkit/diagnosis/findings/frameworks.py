"""Findings inside a training framework, where one line of the user's holds all the time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from labkit.core.frames import Line
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings.case import Case, costliest, seconds_of
from labkit.diagnosis.findings.remainder import where_the_time_is
from labkit.diagnosis.places import STARTING_WORKERS
from labkit.diagnosis.result import Finding
from labkit.recording.frames import Framework, Task
from labkit.units import format_ratio


class Cure(NamedTuple):
    setting: str  # the arguments that ask for this work, with a | between them
    fix: str


_KINDS: dict[Task, tuple[str, float]] = {  # with the share from which each is told
    "evaluation": ("frequent evaluation", 0.3),
    "saving": ("frequent saving", 0.1),
    "logging": ("frequent logging", 0.15),
    "collation": ("slow collation", 0.15),
}
_CURES: dict[tuple[Framework, Task], Cure] = {
    ("Trainer", "evaluation"): Cure(
        "eval_steps|eval_strategy",
        'Raise `eval_steps`, or pass `eval_strategy="epoch"`. A smaller `eval_dataset` or a larger '
        "`per_device_eval_batch_size` helps too.",
    ),
    ("Trainer", "saving"): Cure(
        "save_steps|save_strategy",
        'Raise `save_steps`, or pass `save_strategy="epoch"`. `save_only_model=True` leaves out '
        "the optimizer.",
    ),
    ("Trainer", "logging"): Cure(
        "logging_steps|logging_strategy|callbacks",
        "Raise `logging_steps`, or give `report_to` fewer trackers.",
    ),
    ("Trainer", "collation"): Cure(
        "data_collator",
        "Prepare the examples once, with `dataset.map`, so that the collator only pads. Or raise "
        "`dataloader_num_workers`.",
    ),
    ("Lightning", "evaluation"): Cure(
        "val_check_interval|check_val_every_n_epoch",
        "Raise `val_check_interval` or `check_val_every_n_epoch`, or set `limit_val_batches`.",
    ),
    ("Lightning", "saving"): Cure(
        "every_n_train_steps|every_n_epochs",
        "Raise `every_n_train_steps` or `every_n_epochs` of `ModelCheckpoint`, or pass it "
        "`save_weights_only=True`.",
    ),
    ("Lightning", "logging"): Cure(
        "log_every_n_steps",
        "Raise `log_every_n_steps`, call `self.log` for fewer values, or pass `enable_progress_bar=False`.",
    ),
    ("Lightning", "collation"): Cure(
        "collate_fn",
        "Prepare the examples once, so that `collate_fn` only stacks them. Or raise `num_workers`.",
    ),
}


def jobs_beside_training(case: Case) -> Iterator[Finding]:
    if case.framework is None:
        return
    training = seconds_of(case.where(lambda cost: cost.place.task == "training")) or 1
    for task, (kind, least) in _KINDS.items():
        costs = case.where(lambda cost: cost.place.task == task and cost.called != STARTING_WORKERS)
        if case.share(costs) < least:
            continue
        cure = _CURES[case.framework, task]
        evidence = (
            f"{task.capitalize()} takes {format_ratio(seconds_of(costs) / training)} as long as training."
        )
        if task != "evaluation":
            evidence += f" {where_the_time_is(costs)}"
        yield case.claim(costs, kind, _line_to_mend(case, task, costs), evidence, cure.fix)


def _line_to_mend(case: Case, task: Task, costs: list[Cost]) -> Line:
    """The user's own collator, if that takes the time. Otherwise the setting that asks for the work."""
    assert case.framework
    # The lines that every stack in the framework begins with end in the call of `train` or `fit`.
    calling = min((cost.place.lines for cost in case.all_costs if cost.place.task), key=len)
    busiest = costliest(costs, lambda cost: cost.place)
    if task == "collation" and busiest.lines != calling:
        return busiest.line
    names = _CURES[case.framework, task].setting.split("|")
    settings = (line for name in names for line in case.lines_matching(f"{name}=.*"))
    return next(settings, calling[-1] if calling else busiest.line)
