"""Lesson 06: `+` against `+=`, alone and in the block, and what pays instead."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from labkit.core.clock import gpu_seconds
from labkit.core.devices import about
from labkit.core.values import clone_tree
from labkit.internals.compiler import toolchain_errors
from labkit.machine import host
from labkit.memory import footprint
from labkit.reproduce.rows import Row
from labkit.timing import compare
from labkit.units import first_line
from labkit.workloads import residual

TARGETS = {1024: 1.4, 4096: 2.0}  # tokens -> the fastest variant over the 2022 block, on a CPU
LAYOUTS = ("f(x) + x", "x + f(x)", "f(x).add_(x)", "x += f(x)")


def _race(
    case: str,
    variants: dict[str, Callable[..., Any]],
    args: tuple[Any, ...],
    budget_s: float,
    target: float | None,
) -> Iterator[Row]:
    device, kind = args[0].device, about(args[0].device)
    race = compare(variants, inputs=lambda: args, budget_s=budget_s, title=case)
    for name, fn in variants.items():
        row = Row.of(case, race, name, at_least=target if name == race.fastest else None)
        on_gpu = gpu_seconds(fn, lambda: clone_tree(args), device) if kind.is_accelerator else None
        peak = footprint(fn, *clone_tree(args)).peak_bytes if kind.reports_allocations else None
        yield replace(row, peak_bytes=peak, gpu_seconds=on_gpu)


def _level(tokens: int, device: torch.device, dtype: torch.dtype, budget_s: float) -> Iterator[Row]:
    size = f"{tokens:,} tokens, fp{dtype.itemsize * 8}"
    stage, image, context = residual.make_stage(tokens, device=device, dtype=dtype)
    block, x = stage.block, stage.to_tokens(image)
    adds: dict[str, Callable[..., Any]] = {"x + y": torch.add, "x += y": torch.Tensor.add_}
    yield from _race(
        f"add alone, {size}", adds, (x.contiguous(), torch.randn_like(x.contiguous())), budget_s, None
    )

    fused = residual.with_fused_attention(block)
    variants: dict[str, Callable[..., Any]] = {
        "2022 block": block,
        "x += f(x)": partial(block, residual=residual.plus_equals),
        "fused attention": partial(fused, residual=residual.into_branch),
        "fused, sliced": partial(fused, residual=residual.sliced),
    }
    if feature := host(device).compile:
        try:
            compiled = torch.compile(fused, dynamic=False)
            compiled(x, context)
            variants["fused, compiled"] = compiled
        except toolchain_errors() as error:
            yield Row.skipped(f"compiled block, {size}", first_line(error))
    else:
        yield Row.skipped(f"compiled block, {size}", feature.reason)
    yield from _race(f"block, {size}", variants, (x, context), 3 * budget_s, TARGETS[tokens])

    # A CPU spends seconds on each call at the largest size, and the smaller one asks the same question.
    if device.type != "cpu" or tokens < max(residual.SIZES):
        layouts: dict[str, Callable[..., Any]] = {
            n: partial(stage, residual=residual.VARIANTS[n]) for n in LAYOUTS
        }
        yield from _race(f"with convolutions, {size}", layouts, (image, context), 3 * budget_s, None)


@torch.no_grad()
def run(device: torch.device, budget_s: float) -> Iterator[Row]:
    for dtype in (torch.float32, torch.float16) if device.type == "cuda" else (torch.float32,):
        for tokens in TARGETS:
            try:
                yield from _level(tokens, device, dtype, budget_s)
            except (MemoryError, RuntimeError) as error:
                yield Row.for_lack_of_memory(f"block, {tokens:,} tokens", error)
