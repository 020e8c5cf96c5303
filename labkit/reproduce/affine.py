"""Why `x * w + b` lost to BatchNorm: every variant, beside a plain copy."""

from collections.abc import Iterator
from functools import partial

import torch

from labkit.core.agreement import difference
from labkit.machine import host, require_memory
from labkit.reproduce.rows import Row
from labkit.timing import ResultsDiffer, compare
from labkit.units import format_bytes
from labkit.workloads import affine


def _require_equal(variants: dict[str, affine.Variant], args: tuple[torch.Tensor, ...]) -> None:
    """`compare` would pass a variant that left the last one's answer in the buffer that they share."""
    expected = affine.broadcast(*args)
    for name, variant in variants.items():
        result = variant(*args)
        if problem := difference(result, expected):
            raise ResultsDiffer(f"Variant {name!r} differs from x * w + b: {problem}.")
        result.fill_(torch.nan)  # so that the next user of the buffer has to write it


def run(device: torch.device, budget_s: float) -> Iterator[Row]:
    machine, shape = host(device), torch.Size(affine.shape_for(device))
    size = shape.numel() * torch.float32.itemsize
    case = f"Affine, {format_bytes(size)}"
    require_memory(8 * size, "The affine race", device)
    for feature in (machine.torchscript, machine.compile):
        if not feature:
            yield Row.skipped(f"{case}, {feature.name}", feature.reason)
    backend = "inductor" if machine.compile else None
    args = affine.operands(shape, device)

    variants = affine.allocating(script=bool(machine.torchscript), backend=backend)
    floor = {"x.clone()": lambda x, w, b: x.clone()}
    race = compare(variants | floor, inputs=lambda: args, budget_s=2 * budget_s, floors=floor)
    notes = {"x.clone()": "the floor: moves the same bytes and computes nothing"}
    if not machine.fusion:
        notes |= {name: f"not fused: {machine.fusion.reason}" for name in variants if "scripted" in name}
    for name in race.names[1:]:
        yield Row.of(
            case, race, name, at_least=1.6 if name == race.fastest else None, note=notes.get(name, "")
        )

    # The buffer is no argument, or `compare` would see it written and hand out a fresh one for each call.
    out = torch.empty_like(args[0])
    variants = {name: partial(fn, out=out) for name, fn in affine.reusing(backend=backend).items()}
    _require_equal(variants, args)
    floor = {"out.copy_(x)": lambda x, w, b: out.copy_(x)}
    race = compare(floor | variants, inputs=lambda: args, budget_s=budget_s, floors=floor)
    for name in variants:
        yield Row.of(f"{case}, reused buffer", race, name, at_least=1 / 1.3 if name == race.fastest else None)
