"""Findings that PyTorch raises by itself: writes to leaves and views, and saves that no hook saw."""

from __future__ import annotations

import linecache
import math
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor

from labkit.core.frames import is_users
from labkit.core.trees import dtype_name, tensors_in
from labkit.inplace.blaming.clues import Case, Clues
from labkit.inplace.blaming.explaining import write_event
from labkit.inplace.blaming.origins import Origin
from labkit.inplace.blaming.result import Event, Finding, Kind
from labkit.inplace.blaming.scenes import Scene, dotted_names, look_up, stack_of_error
from labkit.inplace.blaming.sites import Site
from labkit.inplace.blaming.watcher import Watcher
from labkit.inplace.blaming.write_log import memory_of
from labkit.internals.dynamo import compile_failure
from labkit.internals.tensors import base, version
from labkit.units import first_line

_LEAF = re.compile(r"leaf Variable that requires grad (is being|has been) used in an in-place operation")
_VIEW = re.compile(r"(is a view|view was created in \w+ mode) and is being modified inplace")
_BASE = re.compile(r"its base or another view of its base has been modified inplace")
_INFERENCE = re.compile(r"Inference tensors cannot be saved|Inplace update to inference tensor")
_VERSION = re.compile(
    r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*?is at version (\d+); expected version (\d+)"
)

Frames = list[tuple[FrameType, int]]
SceneOf = Callable[[Tensor | None], list[Scene]]


def _named_tensors(frames: Frames) -> Iterator[Tensor]:
    """The tensors that the failing lines mention, innermost line first. The error does not say which."""
    for frame, lineno in reversed(frames):
        scope = {**frame.f_globals, **frame.f_locals}
        line = linecache.getline(frame.f_code.co_filename, lineno)
        for dotted in dotted_names(line) or frame.f_code.co_varnames:
            yield from tensors_in(look_up(dotted, scope.get)[1])


def _is_leaf(t: Tensor) -> bool:
    viewed = base(t)
    return t.requires_grad and (t if viewed is None else viewed).is_leaf


def _is_spoiled(t: Tensor) -> bool:
    try:
        _ = t.grad_fn
    except RuntimeError as error:
        return bool(_BASE.search(str(error)))
    return False


def _finding(kind: Kind, t: Tensor | None, timeline: tuple[Event, ...], why: str, fix: str) -> Finding:
    if t is None:
        return Finding(kind, timeline, None, None, None, None, why, fix)
    return Finding(kind, timeline, tuple(t.shape), dtype_name(t.dtype), None, version(t), why, fix)


def _made(origin: Origin | None) -> list[Event]:
    return [Event("made", origin.site.location, origin.position, origin.site.module)] if origin else []


def _leaf(refused: Event, frames: Frames, scene_of: SceneOf, watcher: Watcher) -> Case:
    t = next(filter(_is_leaf, _named_tensors(frames)), None)
    origin = None if t is None else watcher.origins.of(t)
    if replayed := any(f.f_code.co_name == "backward" and "ctx" in f.f_code.co_varnames for f, _ in frames):
        why = (
            "A reentrant checkpoint replays its segment during backward, on detached inputs. "
            "There the input is a leaf that requires grad, and a leaf may not be written."
        )
        fix = (
            "Go out of place on this line (`inplace=False`), or clone the input at the start of the segment."
        )
    else:
        why = (
            "The gradient is taken with respect to this tensor, which makes it a leaf of the graph. "
            "Autograd cannot record a write to a leaf, or to a view of one."
        )
        fix = (
            "If the write is part of the model, write to a clone (`x = x.clone()` first). "
            "Put it under `torch.no_grad()` only if it updates a weight: there, whatever computed the "
            "written values gets no gradient, and nothing is raised."
        )
        why += " A call of `requires_grad_()` made it one." * bool(origin)
    # A write to a leaf that a layer did not make on its way may be meant to last, so it counts as shared.
    is_passing = replayed or bool(origin and origin.site.module)
    scenes = [replace(scene, shared=scene.shared or not is_passing) for scene in scene_of(t)]
    timeline = (*_made(None if replayed else origin), refused)
    return Case(_finding("leaf", t, timeline, why, fix), Clues(None, scenes))


def _inference(refused: Event, frames: Frames, message: str, watcher: Watcher) -> Case:
    t = next((t for t in _named_tensors(frames) if t.is_inference()), None)
    origin = None if t is None else watcher.origins.of(t)
    entered = origin.entered if origin else None
    switched = [Event("switched on", entered.location, None, entered.module)] if entered else []
    use = replace(refused, what="saved") if "saved" in message else refused
    why = (
        "This tensor was made under `torch.inference_mode()`"
        + ("" if origin else ", before the step or where blame could not see it")
        + ", and was kept, as a cache is. Outside that mode it cannot be saved for backward or written to."
    )
    fix = "Use `torch.no_grad()` there instead, or clone the tensor after that mode has ended."
    finding = _finding("inference", t, (*switched, *_made(origin), use), why, fix)
    return Case(finding, Clues(None, entered_by=entered.instruction if entered else None))


def _view_origin(message: str) -> str:
    if "multiple views" in message:
        return "one of several views that one call returned (chunk, split, unbind)"
    if "custom Function" in message:
        return "a view that a custom Function or a backward hook returned"
    return "a view that was made while gradients were off"


def _view(refused: Event, frames: Frames, message: str, scene_of: SceneOf) -> Case:
    t = next((t for t in _named_tensors(frames) if base(t) is not None), None)
    why = f"This tensor is {_view_origin(message)}. Autograd cannot rewrite such a view's history."
    finding = _finding("view", t, (refused,), why, "Go out of place on this line, or clone the view first.")
    return Case(finding, Clues(None, scene_of(t)))


def _spoiled_view(site: Site, frames: Frames, message: str, watcher: Watcher) -> Finding:
    """This error comes when the view is next used, so the write lies further back."""
    in_scope = (t for frame, _ in reversed(frames) for t in tensors_in(dict(frame.f_locals)))
    t = next(filter(_is_spoiled, _named_tensors(frames)), None)
    t = next(filter(_is_spoiled, in_scope), None) if t is None else t
    writes = (w for key, w in reversed(watcher.recent) if t is not None and key == id(memory_of(t)))
    timeline = write_event(next(writes, None)), Event("needed", site.location, watcher.position, site.module)
    why = f"This tensor is {_view_origin(message)}, and the tensor that it views was written afterwards."
    return _finding("view", t, timeline, why, "Go out of place at the write, or take the view after it.")


def _saved_unseen(site: Site, error: re.Match[str], watcher: Watcher) -> Finding:
    shape = tuple(map(int, re.findall(r"\d+", error[1])))
    found, expected = int(error[2]), int(error[3])
    fitting = [w for _, w in watcher.recent if w.version == expected and w.window]
    same_size = [w for w in fitting if w.window and math.prod(w.window.shape) == math.prod(shape)]
    candidates = same_size or [w for w in fitting if w.target == "slice"]
    write = candidates[0] if len({w.site.location for w in candidates}) == 1 else None
    needed = Event("needed", site.location, watcher.position, version=found)
    why = (
        "Backward needs this tensor as it was when it was saved, and a write moved its version counter. "
        "It was saved where blame could not see it: before the step, on another thread, "
        "in torch.func or while torch.compile was tracing."
    )
    fix = (
        "If state is carried in from an earlier step, detach it. "
        "Otherwise move the forward pass into the step to see the saving line, and clone the tensor there."
    )
    timeline = Event("saved", None, version=expected), write_event(write), needed
    return Finding("version", timeline, shape, None, expected, found, why, fix)


def _case_of(error: RuntimeError, watcher: Watcher) -> Case | None:
    """The finding behind one of autograd's in-place errors. None for any other error."""
    message = str(error)
    if not any(pattern.search(message) for pattern in (_LEAF, _VIEW, _BASE, _INFERENCE, _VERSION)):
        return None
    frames = list(traceback.walk_tb(error.__traceback__))
    site = watcher.sites.along(frames)
    refused = Event("refused", site.location, watcher.position, site.module)
    if "TorchScript" in message:
        watcher.sites.note_torchscript()

    def scene_of(t: Tensor | None) -> list[Scene]:
        named = list(_named_tensors([entry for entry in frames if is_users(entry[0])][-1:]))
        scene = None if t is None else watcher.scenes.look(t, stack_of_error(error), named)
        return [scene] if scene else []

    if _LEAF.search(message):
        return _leaf(refused, frames, scene_of, watcher)
    if _INFERENCE.search(message):
        return _inference(refused, frames, message, watcher)
    if _VIEW.search(message):
        return _view(refused, frames, message, scene_of)
    if counted := _VERSION.search(message):
        return Case(_saved_unseen(site, counted, watcher))
    return Case(_spoiled_view(site, frames, message, watcher))


def watch(watcher: Watcher, call: Callable[[], Any], notes: list[str]) -> tuple[list[Case], bool]:
    """Run the step once. Returns the findings that PyTorch raised, and whether it was compiling then."""
    try:
        watcher.run(call)
    except RuntimeError as error:
        if case := _case_of(error, watcher):
            watcher.has_stopped = True
            notes.append("The step stopped at this error, so what follows it was not checked.")
            is_the_compilers = case.finding.kind == "version" and compile_failure(error) is not None
            return [case._replace(earlier_passes=max(watcher.backward_passes - 1, 0))], is_the_compilers
        counted = any(finding.kind == "version" for finding in watcher.findings.values())
        if not (counted and error is watcher.failed_backward):
            raise
        # Unwatched, the version error would have come first, and this one may well follow from it.
        notes.append(f"Past the first finding, backward failed: {first_line(error)}")
    finally:
        watcher.failed_backward = None
    return [case for error in watcher.thread_errors if (case := _case_of(error, watcher))], False
