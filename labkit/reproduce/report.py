"""Running the experiments, and their table as text or JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from labkit.core.results import Result
from labkit.machine import Host, host
from labkit.reproduce.isolation import rows_from_new_process
from labkit.reproduce.rows import Row
from labkit.units import format_bytes, format_seconds, text_table

# Each is a module beside this one, with `run(device, budget_s)` yielding rows.
EXPERIMENTS = ("headline", "residual", "affine", "lstm", "eam", "capstone")
JSON_FORMAT = 1


@dataclass(frozen=True, repr=False)
class Report(Result):
    machine: Host
    rows: tuple[Row, ...]
    interrupted: bool = False

    def to_json(self) -> str:
        def record(row: Row) -> dict[str, Any]:
            return {**asdict(row), "verdict": row.speedup and row.speedup.verdict, "met": row.met}

        machine = {**asdict(self.machine), "device": str(self.machine.device)}
        rows = list(map(record, self.rows))
        document = {"format": JSON_FORMAT, "machine": machine, "rows": rows, "interrupted": self.interrupted}
        return json.dumps(document, indent=2, allow_nan=False)

    def __repr__(self) -> str:
        notes = list(dict.fromkeys(row.note for row in self.rows if row.note))

        def cells(row: Row) -> dict[str, object]:
            return {
                "case": row.case,
                "variant": row.variant,
                "time": "" if row.seconds is None else format_seconds(row.seconds),
                "GPU time": "" if row.gpu_seconds is None else format_seconds(row.gpu_seconds),
                "peak": "" if row.peak_bytes is None else format_bytes(row.peak_bytes),
                "speedup (95%)": row.speedup if row.speedup and row.variant != row.over else "",
                "over": row.over if row.variant != row.over else "",
                "target": row.target,
                "note": notes.index(row.note) + 1 if row.note else "",
            }

        table = list(map(cells, self.rows))
        used = [column for column in cells(Row("")) if any(row[column] for row in table)]
        lines = [repr(self.machine), "", text_table(used, [[row[c] for c in used] for row in table]), ""]
        lines += [f"{number}. {note}" for number, note in enumerate(notes, 1)]
        if any(row.target.endswith("not shown") for row in self.rows):
            lines.append('"not shown": the interval holds the target. A larger budget narrows it.')
        return "\n".join(lines + ["Interrupted: the table is incomplete."] * self.interrupted).rstrip()


def reproduce(
    device: str | torch.device | None = None, budget_s: float = 3.0, only: Sequence[str] | None = None
) -> Report:
    """Run the experiments named in `only`, or all of them, with `budget_s` for each race.

    Each gets a new process, because what an earlier one left in the allocator changes its times.
    """
    machine = host(device)
    if unknown := [name for name in only or () if name not in EXPERIMENTS]:
        raise ValueError(f"There is no experiment {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}.")
    if not 0 < budget_s < math.inf:
        raise ValueError(f"The budget must be a positive number of seconds, such as 3. Got {budget_s!r}.")
    rows: list[Row] = []
    try:
        for name in only or EXPERIMENTS:
            for row in rows_from_new_process(name, machine, budget_s):
                # The targets were set for a CPU.
                rows.append(row if machine.device.type == "cpu" else replace(row, at_least=None))
    except KeyboardInterrupt:
        return Report(machine, tuple(rows), interrupted=True)
    return Report(machine, tuple(rows))
