"""The causes of lost time that are worth telling, with their cures. Shares are of all the traced time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

from labkit.core.frames import Location
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.gpu.account import Account, costliest, is_collective
from labkit.diagnosis.gpu.host import Doing, short_name
from labkit.diagnosis.gpu.idle import Stall
from labkit.diagnosis.gpu.waits import direction
from labkit.diagnosis.result import NO_LINE, WORTH_TELLING, Finding
from labkit.diagnosis.usage import Cause
from labkit.edits.settings import PINNING
from labkit.recording.trace import DeviceEvent
from labkit.units import format_seconds, format_share, listed, plural

LAUNCH_BOUND = 2 * WORTH_TELLING  # the profiler itself slows each launch, so less would not be a finding
FEWEST_KERNELS = 10  # fewer say nothing about the pace of launches

_READS_A_VALUE = re.compile(r"aten::(item|_local_scalar_dense|is_nonzero|equal|allclose)$")
_SIZED_BY_VALUES = re.compile(
    r"aten::_?(nonzero|index|masked_select|unique|where|repeat_interleave|bincount)"
)
_ALLOCATES = re.compile(r"(cuda|hip)(Malloc|Free|HostAlloc|HostMalloc)")
_PINNED = f"Pass {PINNING.in_words()}, and move the batches with `non_blocking=True`."
_UNNAMED = "code that the trace does not name"


class Culprits(NamedTuple):
    """The calls behind some lost time, in nanoseconds, and the line of the costliest."""

    times: Counter[str]
    location: Location

    @classmethod
    def of(cls, parts: Iterable[tuple[str, Location | None, int]]) -> Culprits:
        times, lines = Counter[str](), Counter[tuple[str, Location | None]]()
        for name, line, nanoseconds in parts:
            times[name] += nanoseconds
            lines[name, line] += nanoseconds
        ((first, _),) = times.most_common(1)
        return cls(times, next(line for (name, line), _ in lines.most_common() if name == first) or NO_LINE)

    @property
    def first(self) -> str:
        return self.times.most_common(1)[0][0]

    def __str__(self) -> str:
        top = [(name, t) for name, t in self.times.most_common(3) if 20 * t >= self.times[self.first]]
        return listed([f"{name if name == _UNNAMED else f'`{name}`'} ({_time(t)})" for name, t in top])


def findings_of(account: Account) -> tuple[Finding, ...]:
    """The costliest first. A stall has one cause, so their shares do not overlap."""
    rules = (_loader, _waits, _launches, _communication, _copies, _host_work)
    return tuple(sorted((f for rule in rules for f in rule(account)), key=lambda f: -(f.share or 0)))


def _time(nanoseconds: float) -> str:
    return format_seconds(nanoseconds / 1e9)


def _lost(stalls: Iterable[Stall]) -> int:
    return sum(stall.end - stall.start for stall in stalls)


def _stalls(account: Account, cause: Cause) -> list[Stall]:
    """Those of the host's that have this cause, or none if together they are not worth telling."""
    stalls = [stall for stall in account.stalls if stall.cause == cause and stall.doing]
    return stalls if account.share(_lost(stalls)) >= WORTH_TELLING else []


def _culprits(account: Account, stalls: list[Stall]) -> Culprits:
    def part(stall: Stall, doing: Doing) -> tuple[str, Location | None, int]:
        time = doing.call.start if doing.call and stall.cause == "waits" else (stall.start + stall.end) // 2
        return doing.name or _UNNAMED, account.host.line(doing, stall.thread, time), stall.end - stall.start

    return Culprits.of(part(stall, stall.doing) for stall in stalls if stall.doing)


def _finding(kind: str, culprits: Culprits, share: float, evidence: str, fix: str) -> Finding:
    return Finding(kind, culprits.location, share, evidence, fix, lesson_on(kind), culprits.first)


def _idle(account: Account, stalls: list[Stall]) -> str:
    return f"The {'GPU is idle' if account.kernels else 'loop runs no model'} for {_time(_lost(stalls))}"


def _loader(account: Account) -> Iterator[Finding]:
    if not (stalls := _stalls(account, "loader")):
        return
    culprits = _culprits(account, stalls)
    fetches = {stall.doing.call for stall in stalls if stall.doing}
    times = [fetch.end - fetch.start for fetch in fetches if fetch]
    evidence = (
        f"{_idle(account, stalls)} while the DataLoader fetches {plural(len(times), 'batch', 'batches')}"
    )
    if "SingleProcess" in culprits.first:
        evidence += ". It has no workers, so it loads them in the loop's own process."
        fix = "Add workers, as in `DataLoader(..., num_workers=4)`, so that they load during the step."
        fix += "" if account.kernels else " They need cores that the model leaves free."
    elif len(account.host.steps) > 1 and max(times) > 0.8 * sum(times):
        evidence += f". It has workers, and one fetch takes {_time(max(times))} of that."
        fix = (
            "If that is an epoch's first batch, pass `persistent_workers=True`, so that they start only "
            "once. If it comes back every few steps of a longer trace, they are too slow to keep up."
        )
    else:
        evidence += ". It has workers, and they do not keep up."
        fix = "Raise `num_workers` if there are cores to spare, or do less for each sample in `__getitem__`."
    yield _finding("slow data loading", culprits, account.share(_lost(stalls)), evidence, fix)


def _harmless_reads(account: Account) -> int:
    """How often a scalar is read, if that never waits. Such reads look like the cause, and are not."""
    threads = account.trace.threads.values()
    reads = [span for spans in threads for span in spans if span.name == "aten::_local_scalar_dense"]
    doing = account.host.doing
    waits = any(d.cause == "waits" for r in reads for _, _, d in doing[r.thread].during(r.start, r.end))
    return 0 if waits or len(reads) < 2 else len(reads)


def _waits(account: Account) -> Iterator[Finding]:
    if not (account.kernels and (stalls := _stalls(account, "waits"))):
        return
    host, culprits = account.host, _culprits(account, stalls)
    # An operator's copy tells what it waits for, and is often followed by a second call that synchronises.
    copies = {
        host.around[event.launch].operator or event.launch: direction(event.name)
        for event in account.trace.device_events
        if event.kind == "copy"
    }
    ways, calls = Counter[str](), Counter[str]()
    for stall in stalls:
        if (doing := stall.doing) and doing.call and doing.name == culprits.first:
            ways[copies.get(doing.operator or doing.call, "")] += stall.end - stall.start
            calls[doing.call.name] += stall.end - stall.start
    name, way = culprits.first, max(ways, key=ways.__getitem__, default="")
    evidence = f"{_idle(account, stalls)} during or just after the host's waits in {culprits}."
    if calls and name not in calls:
        evidence += f" `{name}` waits in `{calls.most_common(1)[0][0]}`"
        evidence += f", to copy {way} the GPU." if way else "."
    if 2 * (queued := _lost(stall for stall in stalls if stall.is_queued)) > _lost(stalls):
        evidence += (
            f" For {_time(queued)} of that the GPU had work queued, so it may have waited for another "
            "stream, or run kernels that the trace lacks. The gain would then be smaller."
        )
    if reads := _harmless_reads(account):
        evidence += f" None of the {reads:,} reads of a scalar, as by `.item()`, waits for the GPU."
    if _READS_A_VALUE.match(name):
        fix = (
            "`.item()`, `float(x)` and `if x:` each wait for all queued kernels. Keep such values on the "
            "GPU, and read them once in many steps."
        )
    elif _SIZED_BY_VALUES.match(name) and way != "to":
        fix = (
            "The size of its result depends on a tensor's values, which the host must read first. Keep the "
            "shape fixed, as `torch.where(mask, x, 0)` does."
        )
    elif way == "to":
        fix = f"{_PINNED} Make constants on the GPU, once."
    elif way == "from":
        fix = (
            "Keep the values on the GPU, or fetch them less often. If the host needs them each time, copy "
            "them to pinned memory with `non_blocking=True`, and synchronise only where they are read."
        )
    elif name in calls:
        fix = "Synchronise only where the host needs a result, and not in each step to time or to log it."
    else:
        fix = f"Call `{name}` less often. `torch.cuda.set_sync_debug_mode(1)` warns at the lines that wait."
    yield _finding("waiting for the GPU", culprits, account.share(_lost(stalls)), evidence, fix)


def _launches(account: Account) -> Iterator[Finding]:
    if len(account.kernels) < FEWEST_KERNELS or not (stalls := _stalls(account, "launches")):
        return
    phases = account.host.phases
    updating = [stall for stall in stalls if phases.at(stall.start) == "optimizer"]
    if account.share(_lost(updating)) >= WORTH_TELLING and (found := _optimizer_loop(account, updating)):
        yield found
        stalls = [stall for stall in stalls if phases.at(stall.start) != "optimizer"]
    if (share := account.share(_lost(stalls))) < LAUNCH_BOUND:
        return
    kernels = [kernel for kernel in account.kernels if kernel.launch]
    launches = {kernel.launch for kernel in kernels if kernel.launch}
    counts = Counter(map(account.operator_of, kernels))
    ((name, count),) = counts.most_common(1)
    lines = Counter(account.line_of(kernel) for kernel in kernels if account.operator_of(kernel) == name)
    evidence = (
        f"{_idle(account, stalls)} between kernels that it runs faster than the host launches them. There "
        f"are {plural(len(launches), 'launch', 'launches')}, and the median kernel takes "
        f"{_time(median(kernel.end - kernel.start for kernel in kernels))}. `{name}` has the most kernels "
        f"({count:,})."
    )
    if any("GraphLaunch" in launch.name for launch in launches):
        fix = (
            "Some of the work is replayed from CUDA graphs already. Capture the rest too, or use larger "
            "batches."
        )
    elif any(launch.name.startswith(("cu", "hip")) for launch in launches):
        fix = (
            'Replay the launches as one with CUDA graphs: `torch.compile(model, mode="reduce-overhead")`, or '
            "`torch.cuda.graph`. They need fixed shapes. Larger batches also give each launch more work."
        )
    else:
        fix = "Fuse the kernels with `torch.compile`, or give each launch more work with larger batches."
    culprits = Culprits(counts, lines.most_common(1)[0][0] or NO_LINE)
    yield _finding("launch-bound", culprits, share, evidence, fix)


def _optimizer_loop(account: Account, stalls: list[Stall]) -> Finding | None:
    """None if the optimizer already updates its parameters together."""
    host = account.host
    kernels = [k for k in account.kernels if k.launch and host.phases.at(k.launch.start) == "optimizer"]
    together = sum(account.operator_of(k).startswith(("aten::_foreach", "aten::_fused")) for k in kernels)
    if 2 * together >= len(kernels):
        return None
    culprits = Culprits.of(
        (short_name(span.name), host.line(Doing(range=span), span.thread, span.start), span.end - span.start)
        for span in host.ranges["optimizer"]
    )
    evidence = (
        f"{_idle(account, stalls)} while {culprits} launch {plural(len(kernels), 'kernel')} one by one."
    )
    fix = (
        "Update all parameters in a few kernels: pass `fused=True` or `foreach=True`, if the optimizer has "
        "it."
    )
    return _finding("optimizer loop", culprits, account.share(_lost(stalls)), evidence, fix)


def _behind(account: Account, events: Iterable[DeviceEvent]) -> Culprits:
    return Culprits.of((account.operator_of(e), account.line_of(e), e.end - e.start) for e in events)


def _communication(account: Account) -> Iterator[Finding]:
    stalls = [stall for stall in account.stalls if stall.cause == "communication"]
    exposed = round(account.gpu.communication_seconds * 1e9) if account.gpu else 0
    if (share := account.share(exposed + _lost(stalls))) < WORTH_TELLING:
        return
    if exposed > _lost(stalls):
        collectives = [kernel for kernel in account.kernels if is_collective(kernel.name)]
        culprits = _behind(account, collectives)
        (kernel, *_) = costliest((short_name(k.name.partition("(")[0]), k.end - k.start) for k in collectives)
        evidence = f"For {_time(exposed)} the GPU runs nothing but collectives, most of all `{kernel.name}`."
    else:
        culprits = _culprits(account, stalls)
        evidence = f"{_idle(account, stalls)} during {culprits}."
    fix = (
        "A collective also lasts while it waits for the slowest rank, which the traces of all ranks together "
        "will show. If none is late, send less or less often, or compute meanwhile with `async_op=True`."
    )
    yield _finding("communication", culprits, share, evidence, fix)


def _copies(account: Account) -> Iterator[Finding]:
    if not account.gpu or (share := account.share(account.gpu.copy_seconds * 1e9)) < WORTH_TELLING:
        return
    copies = [
        event for event in account.trace.device_events if event.kind == "copy" and direction(event.name)
    ]
    (most, *_) = costliest((copy.name, copy.end - copy.start) for copy in copies)
    evidence = (
        f"For {format_seconds(account.gpu.copy_seconds)} the GPU only copies between the host and itself, "
        f"most of all in {plural(most.calls, 'call')} of `{short_name(most.name)}`."
    )
    fix = "Copy fewer bytes, or copy on a second stream while the first computes."
    if "Pageable" in most.name:
        fix = f"{_PINNED if direction(most.name) == 'to' else 'Copy into pinned memory.'} {fix}"
    yield _finding("copies to or from the GPU", _behind(account, copies), share, evidence, fix)


def _host_parts(account: Account, stall: Stall, doing: Doing) -> Iterator[tuple[str, Location | None, int]]:
    """Named after the innermost that is known: a runtime call, an operator, a Python call or a range."""
    host = account.host
    if span := doing.call or doing.operator:
        yield short_name(span.name), host.line(doing, stall.thread, stall.start), stall.end - stall.start
        return
    for start, end, frame in host.frames(stall.thread).during(stall.start, stall.end):
        name = re.sub(r" of \S+ object at 0x\w+", "", frame.long_call) or (doing.range and doing.range.name)
        yield short_name(name or _UNNAMED), host.line(doing, stall.thread, (start + end) // 2), end - start


def _host_work(account: Account) -> Iterator[Finding]:
    if not (stalls := _stalls(account, "other")):
        return
    culprits = Culprits.of(part for s in stalls if s.doing for part in _host_parts(account, s, s.doing))
    name, kind = culprits.first, "work on the host" if account.kernels else "time outside operators"
    evidence = f"{_idle(account, stalls)} while the host is in {culprits}."
    spans = (s.doing.call or s.doing.operator or s.doing.range for s in stalls if s.doing)
    sort = next((span.kind for span in spans if span and short_name(span.name) == name), "python")
    longest = max(stall.end - stall.start for stall in stalls)
    if name == _UNNAMED:
        fix = (
            "Record with `with_stack=True`, or put `record_function` ranges round the loop's parts, to name "
            "it."
        )
    elif sort == "annotation":
        fix = (
            f"The trace has no operator for that time. Record with `with_stack=True` to see what `{name}` "
            "runs."
        )
    elif sort != "python" and 2 * longest > _lost(stalls):
        evidence += f" One call holds {format_share(account.share(longest))} of the trace."
        fix = (
            "A first call loads libraries and kernels. If this is one, record again after a few steps of "
            "warm-up."
        )
    elif _ALLOCATES.match(name):
        fix = (
            "The allocator goes to the driver, which a steady step need not do. Keep shapes the same from "
            "step to step, and do not call `torch.cuda.empty_cache()` in the loop."
        )
    elif sort == "runtime":
        fix = (
            f"`{name}` takes that time in the driver. See whether other threads or programs use the same "
            "card."
        )
    elif sort == "operator":
        fix = (
            f"`{name}` spends that time on the host. See whether its tensors are on the CPU, or call it less "
            "often."
        )
    else:
        fix = f"Do the work of `{name}` less often, or in another process while the model runs."
    yield _finding(kind, culprits, account.share(_lost(stalls)), evidence, fix)
