"""Where a step's time goes, against the least that its arithmetic and bytes could take on this machine."""

from __future__ import annotations

from collections.abc import Sequence

from labkit.diagnosis.account import PARTS, Account, Part
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.evidence import Evidence
from labkit.diagnosis.gpu_times import Timed
from labkit.recording.data import Roofs
from labkit.recording.seconds import Seconds

SMALL_S = 40e-6  # an operator this quick is mostly the cost of calling it


def _least_seconds(timed: Timed, roofs: Roofs) -> float:
    """No more than it took. A library can beat a roof that was measured briefly, as with TF32 on a GPU."""
    return min(roofs.least_seconds(timed.operator.work), timed.device_seconds or timed.operator.seconds)


def _part_of(cost: Cost) -> Part:
    if cost.phase == "data":
        return "data"
    if cost.waits or cost.call.endswith("sleep") or cost.operator.startswith(("c10d", "_c10d")):
        return "waiting"
    if cost.operator and cost.use.in_counted_step:
        each = max(cost.use.seconds - cost.use.waited_seconds, cost.use.device_seconds) / cost.use.calls
        return "small operators" if each < SMALL_S else "kernels below their roof"
    is_unseen_work = not cost.inspected and cost.phase in ("forward", "backward")
    return "other steps' work" if cost.operator or is_unseen_work else "Python"


def account_of(
    costs: Sequence[Cost], evidence: Evidence, roofs: Roofs | None, step_seconds: float | None
) -> Account | None:
    """None unless a whole step was inspected."""
    total = sum(cost.seconds for cost in costs)
    if not (roofs and step_seconds and total and evidence.counted_operators):
        return None
    least: Seconds[int] = Seconds()
    for timed in evidence.counted_operators:
        uses = evidence.uses[evidence.spot_of(timed.operator.stretch)]
        least[id(uses[timed.operator.name])] += _least_seconds(timed, roofs)
    parts, floors = Seconds[Part](dict.fromkeys(PARTS, 0.0)), Seconds[Part]()
    for cost in costs:
        parts[part := _part_of(cost)] += cost.seconds / total * step_seconds
        floors[part] += least[id(cost.use)]
    for part, floor in floors.items():
        needed = min(floor, parts[part])  # the samples may have given it a little less than it took
        parts[part] -= needed
        parts["at the roof"] += needed
    works = [timed.operator.work for timed in evidence.counted_operators]
    return Account(sum(work.flops for work in works), sum(work.nbytes for work in works), dict(parts))
