"""One watched run of a step: every operator, every write, and every tensor that backward asks for."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from labkit.core.interrupts import raise_if_interrupted
from labkit.core.trees import tensors_in
from labkit.core.values import same_values
from labkit.inplace.blaming import saves
from labkit.inplace.blaming.clues import Case, Clues
from labkit.inplace.blaming.evidence import Damage, Suspect, suspect, tensors_read
from labkit.inplace.blaming.explaining import depends_on_intent, finding_of
from labkit.inplace.blaming.gradients import SharedGradients
from labkit.inplace.blaming.origins import Origins
from labkit.inplace.blaming.replays import Replays
from labkit.inplace.blaming.result import Event, Finding
from labkit.inplace.blaming.scenes import Scenes
from labkit.inplace.blaming.sites import Site, Sites
from labkit.inplace.blaming.unrecorded import UnrecordedWrites
from labkit.inplace.blaming.write_log import Held, Window, Write, WriteLog, memory_of, note_export
from labkit.internals import autograd, nodes
from labkit.internals.dispatch import DispatchMode, written_tensors
from labkit.internals.tensors import base, version

H = TypeVar("H", bound=Held)
#: Each write, the values that it goes to, a copy of them, and its tensor if autograd does not record it.
Pending = list[tuple[Write, Tensor, Tensor, Held | None]]

#: Operators that save an argument and then fill it: (those arguments, the position of `training`).
#: BatchNorm's schema does not even declare that it writes its running statistics.
_OWN_STATE = {
    "native_batch_norm": (slice(3, 5), 5),
    "_native_batch_norm_legit": (slice(3, 5), 5),
    "cudnn_batch_norm": (slice(3, 5), 5),
    "miopen_batch_norm": (slice(3, 5), 5),
    "rrelu_with_noise": (slice(1, 2), 4),
    "rrelu_with_noise_": (slice(1, 2), 4),
}
_THREAD_NOTE = (
    "Backward ran on another thread. If a forward pass ran there too, it was checked only for the errors "
    "that PyTorch raises itself."
)
MOST_SAVES = 200_000  # between two backward passes. Watching one takes about 2 KB
_RECENT_WRITES = 10_000
_REWOUND = 16  # tensors whose old values are kept for a second run


class _Thread(threading.local):
    node: Any = None
    suspects: Sequence[Suspect] = ()


class Watcher(DispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled; run eagerly, it could fail in other ways

    def __init__(self, sites: Sites, step: Any) -> None:
        super().__init__()
        self.sites, self.scenes = sites, Scenes(step, Watcher.run.__code__)
        self.gradients, self.unrecorded = SharedGradients(self.report), UnrecordedWrites(self.report)
        self.origins, self.has_stopped = Origins(sites), False
        self._earlier_passes: dict[tuple[object, ...], int] = {}
        self.replays = Replays(sites, lambda t, site: self.hold(t, Held, site))
        self.position = self.backward_passes = self._saves = 0
        self.findings: dict[tuple[object, ...], Finding] = {}
        self._clues: dict[tuple[object, ...], tuple[Clues, Site | None]] = {}
        self.unplaced: deque[Held] = deque(maxlen=_REWOUND)
        self.last_saved: dict[int, int] = {}
        self.recent: deque[tuple[int, Write]] = deque(maxlen=_RECENT_WRITES)
        self.failed_backward: BaseException | None = None
        self.thread_errors: list[RuntimeError] = []  # these may never reach the step's caller
        self.backward_site = Site(None)
        self._computed = 0  # the position of the last operator that was not a view
        self._here = _Thread()
        self._owner, self._first_node = threading.get_ident(), nodes.next_position()
        self.has_older_graph = False
        self._hooks = saves.uncompiled((saves.pack, saves.unpack))

    def run(self, step: Callable[[], Any]) -> None:
        outer = autograd.top_hooks()
        with ExitStack() as stack:
            saves.active.append(self)
            stack.callback(saves.active.clear)
            stack.callback(self._forget)
            stack.enter_context(autograd.installed_hooks(saves.around(self, outer) if outer else self._hooks))
            stack.enter_context(autograd.wrapping_hooks(self._hooks_entered, self._hooks_left))
            stack.enter_context(autograd.yielding_to_transforms(self._hooks, self._note_transform))
            stack.enter_context(autograd.around_backward(self._backward))
            stack.enter_context(autograd.around_custom_backward(self.gradients.around_custom_backward))
            stack.enter_context(autograd.before_dlpack_export(note_export))
            stack.enter_context(self.origins.watching(lambda: self.position))
            with self:
                step()

    def _forget(self) -> None:
        self._here = _Thread()
        self.replays.clear()

    def _hooks_entered(self, hooks: autograd.Hooks) -> autograd.Hooks:
        return saves.around(self, hooks) if self in autograd.active_modes() else hooks

    def _hooks_left(self, hooks: autograd.Hooks) -> None:
        if autograd.hook_role(hooks) == "checkpoint" and self in autograd.active_modes():
            del self.replays.here.checkpoints[-1:]

    def _note_transform(self) -> None:
        self.sites.limits[
            "A torch.func transform allows no saved-tensor hooks, so inside it only the errors that "
            "PyTorch raises itself were checked."
        ] = None

    @contextmanager
    def _backward(self, outputs: object) -> Iterator[None]:
        modes = autograd.active_modes()
        bare_thread = not modes and threading.get_ident() != self._owner
        with ExitStack() as stack:
            if bare_thread:
                # The engine hands modes and hooks to its own threads, but the user's threads start bare.
                stack.enter_context(self)
                self.sites.limits[_THREAD_NOTE] = None
                if autograd.top_hooks() is None:
                    stack.enter_context(autograd.installed_hooks(self._hooks))
            if autograd.backward_id() < 0 and self in autograd.active_modes():
                self.backward_passes, self._saves = self.backward_passes + 1, 0
                roots = nodes.roots_of(tensors_in(outputs)) if threading.get_ident() == self._owner else []
                self.has_older_graph |= any(nodes.position_of(root) < self._first_node for root in roots)
                site = self.sites.at(sys._getframe())
                # `Thread(target=loss.backward)` has no line of its own: name the one that waits for it.
                self.backward_site = (
                    site if site.location else self.sites.at(sys._current_frames()[self._owner])
                )
                stack.enter_context(self.gradients.backward_pass(outputs))
                stack.callback(self.unrecorded.report_new)
            try:
                yield
            except RuntimeError as error:
                self.failed_backward = error
                if bare_thread:
                    self.thread_errors.append(error)
                raise

    def _site(self) -> Site:
        site = self.sites.at(sys._getframe(2))
        # CUDA's backward thread has no frame of the user's, unless it runs a hook.
        return site if site.location else dataclasses.replace(site, location=self.backward_site.location)

    def _is_the_engines(self, site: Site) -> bool:
        return site.location == self.backward_site.location

    def has_room_for_a_save(self) -> bool:
        self._saves += 1
        if self._saves == MOST_SAVES + 1:
            self.sites.limits[
                f"The step saves over {MOST_SAVES:,} tensors for one backward pass. The later ones were "
                "checked only for the errors that PyTorch raises itself."
            ] = None
        return self._saves <= MOST_SAVES

    def hold(self, t: Tensor, kind: type[H], site: Site | None = None) -> H:
        return kind(t, site or self._site(), self.position)

    def report(self, damage: Damage) -> None:
        write, node = damage.write, autograd.current_node()
        if write is not None:
            if write.blamed and damage.route == "replay" and self._explained(write):
                return
            write.blamed = True
        else:
            self.unplaced.append(damage.held)
        key = (damage.route == "counted", write and write.site.location, damage.held.site.location)
        if not depends_on_intent(damage) and (key not in self._clues or damage.held.operands):
            self._clues[key] = _clues_of(damage), write.site if write else None
        if earlier := self.findings.get(key):
            self.findings[key] = dataclasses.replace(earlier, count=earlier.count + 1)
            return
        site = self.backward_site if node or damage.route in ("compiled", "unrecorded") else self._site()
        needed = Event(
            "needed", site.location, self.position, None, node.name() if node else None, damage.found_version
        )
        self.findings[key], self._earlier_passes[key] = (
            finding_of(damage, needed),
            max(self.backward_passes - 1, 0),
        )

    def cases(self) -> list[Case]:
        """Call this after the run, since an edit changes every execution of its line."""
        cases = []
        for key, finding in self.findings.items():
            clues, site = self._clues.get(key, (None, None))
            scenes, complete = self.scenes.at(site) if site else ([], True)
            clues = clues and dataclasses.replace(clues, scenes=scenes, all_writes_seen=complete)
            cases.append(Case(finding, clues, self._earlier_passes[key]))
        return cases

    def _explained(self, write: Write) -> bool:
        return any(finding.write == write.site.location for finding in self.findings.values())

    def doubt(self, doubted: Suspect) -> None:
        """Report this if the running node turns out to depend on what changed."""
        node = autograd.current_node()
        if autograd.is_python_node(node):  # it may read the tensor in ways that no mode sees
            self.report(doubted.damage)
        elif node is not None:
            here = self._here
            here.node, here.suspects = node, [*(here.suspects if here.node is node else ()), doubted]

    def _try_suspects(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        here, node = self._here, autograd.current_node()
        if here.node is not node:
            region = self.replays.of_running_node()
            kept = [held for held in region.attributes if held.changed()] if region else []
            here.suspects = [suspect(Damage("attribute", held, held.changed_by())) for held in kept]
            here.node = node if region else None
        for doubted in here.suspects:
            is_workspace = any(map(doubted.covers, written_tensors(op, args, kwargs)))
            if not is_workspace and doubted.affects(op, args, kwargs):
                here.suspects = [other for other in here.suspects if other is not doubted]
                self.report(doubted.damage)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = autograd.schema_of(op), kwargs or {}
        self.position += 1
        raise_if_interrupted()
        if self.gradients.has_writes:
            self.gradients.before_operator(tensors_in(args))
        spoiled = self.gradients.left_behind and self.gradients.holders_of(tensors_in(args))
        if spoiled and self._is_the_engines(self._site()):  # a hook may keep a gradient just to look at it
            self.gradients.used(tensors_in(args))
        regions = self.replays.recording()
        if regions:
            self.replays.note_weights(regions, args)
        if schema.is_view:
            # `.numpy()` and `.data` both detach first: the last moment before a write that may go unseen.
            exposed = schema.name == "detach" and autograd.backward_id() < 0
            if exposed:
                self.unrecorded.note_alias(args[0])
            if exposed and (log := WriteLog.find(memory_of(args[0]))):
                log.copy_values()
            return op(*args, **kwargs)
        previous, self._computed = self._computed, self.position
        if self._here.suspects or self.replays.functions:
            self._try_suspects(op, args, kwargs)
        if self.unrecorded.changed:
            self.unrecorded.note_reads(tensors_read(op, args, kwargs))
        replayed = self.replays.replaying(torch.is_grad_enabled())
        if not (regions or replayed or schema.mutates or schema.name in _OWN_STATE):
            result = op(*args, **kwargs)
            if torch.is_inference_mode_enabled():
                self.origins.note(result, self.position)
            return result

        state = self._own_state(schema.name, args, previous)
        written = written_tensors(op, args, kwargs)
        written += [t for t in state if not any(t is other for other in written)]
        if regions:
            read = [t for t in tensors_read(op, args, kwargs) if not any(t is other for other in state)]
            self.replays.note_reads(regions, read)
        taint = self.replays.inherited(replayed, op, args, kwargs, state) if replayed else None
        pending = self.before_writes(written, schema.name, "out" in kwargs, args) if written else []
        result = (
            autograd.call_with_versioning(op, args, kwargs)
            if schema.hides_versioning
            else op(*args, **kwargs)
        )
        for write, t, before, unrecorded in pending:
            write.effective = not same_values(before, t)
            if unrecorded and write.effective:
                self.unrecorded.after_write(unrecorded, write, t, before)
        if regions or replayed:
            self.replays.note_results(regions, replayed, taint, tensors_in([result, written]))
        return result

    def _own_state(self, name: str, args: Sequence[Any], previous: int) -> list[Tensor]:
        """The operator's own state. Its saves of it, made since the `previous` operator, are exempt."""
        where, training = _OWN_STATE.get(name, (slice(0), 0))
        state = tensors_in(args[where]) if len(args) > training and args[training] is True else []
        for log in filter(None, (WriteLog.find(memory_of(t)) for t in state)):
            for ref in [*log.uncopied[-1:], *list(log.followed or ())[-1:]]:
                if isinstance(held := ref(), saves.Save) and held.position >= previous:
                    held.fills_itself = True
        return state

    def before_writes(self, written: list[Tensor], name: str, out: bool, operands: Any) -> Pending:
        site, pending = self._site(), []
        self.scenes.count_write(site)
        for t in written:
            if not self._is_the_engines(site) and self.gradients.is_first_write_to_an_incoming(t):
                self.gradients.before_write(self.hold(t, Held, site), t)
            unrecorded = self.hold(t, Held, site) if self.unrecorded.is_one(t, name) else None
            memory = memory_of(t)
            window = None if memory is t else Window.of(t)
            write = Write(site, self.position, name, window, version(t), "out" if out else _target(t))
            self.recent.append((id(memory), write))
            if log := WriteLog.find(memory):
                log.record(write)
                if name not in _OWN_STATE:
                    self.scenes.note_write(t, site, sys._getframe(), operands)
                if window is not None and (values := window.over(memory)) is not None:
                    pending.append((write, values, values.clone(), unrecorded))
        return pending


def _clues_of(damage: Damage) -> Clues:
    held, write = damage.held, damage.write
    # A clone of the operand would also hide from the caller what the saving call itself writes to it.
    writes_too = any(other.site is held.site for other in held.log.writes)
    return Clues(
        damage.route,
        saved_by=None if damage.route == "gradient" else held.site.instruction,
        operands=frozenset() if writes_too else held.operands,
        to_a_slice=write is not None and write.target == "slice",
    )


def _target(t: Tensor) -> str:
    viewed = base(t)
    whole = t if viewed is None else viewed
    if whole.requires_grad and whole.is_leaf:
        return "parameter"
    if viewed is not None and not t.is_nested and t.numel() < viewed.numel():
        return "slice"
    return "" if t.requires_grad and torch.is_grad_enabled() else "detached"
