"""From damage to words: why it breaks the gradient, and the fix that suits the mechanism."""

from __future__ import annotations

import re
from dataclasses import replace

from labkit.core.trees import dtype_name
from labkit.inplace.blaming.evidence import RAISING, Damage
from labkit.inplace.blaming.result import Event, Finding
from labkit.inplace.blaming.write_log import Write

_OPERATORS = {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/", "pow_": "**"}
_FILLS = ("copy_", "fill_", "zero_", "index_put_", "_index_put_impl_", "normal_", "uniform_")
_MOVE_STEP = (
    "Compute the later loss after the optimizer's step, by running its forward pass again. "
    "Moving the step after the later backward pass also ends the problem, but it changes the training: that "
    "pass adds its gradient to these weights, so the step would apply both. That is right only if these "
    "weights should learn from both losses."
)
_CLONE = "Write to a clone (`x = x.clone()` first), or to a new tensor."

_UNCHECKED = {
    "hooks": "Saved-tensor hooks switch the version check off, and these hooks keep no copy of their own.",
    "checkpoint": "Inside a non-reentrant checkpoint the version check is off.",
    "attribute": "It was kept as an attribute of `ctx`, which has no version check.",
    "rebound": "Assigning to `.data` swaps the memory under a tensor and leaves its version counter alone.",
}
_FIXES = {
    "attribute": "Keep it with `ctx.save_for_backward`, which is checked, and clone it before the write.",
    "unrecorded": (
        "Let autograd see the write: drop `.data`, `detach()` or `no_grad`, and write to a clone. "
        "If the gradient is meant to pass straight through, say so with `x + (new - x).detach()`."
    ),
    "gradient": "Leave the incoming gradient as it is: compute a new tensor from it, and return that.",
    "compiled": (
        "If the saving line's result is only for logging, compute it from a detached tensor, as in "
        "`h.detach().std()`. Otherwise clone the tensor before the write."
    ),
}
_WHYS = {
    "replay": (
        "A checkpoint runs its forward pass again during backward. This tensor had changed since the "
        "first time, so the gradient belongs to a forward pass that never happened."
    ),
    "unrecorded": (
        "Later lines used the new values, but autograd did not record this write. So backward leaves it out, "
        "and the gradient is not the derivative of what the forward pass computed."
    ),
    "gradient": (
        "Backward can hand the same gradient tensor to several branches, as it does for `a + b`. "
        "This write changed it for another branch too, and gradients have no version check."
    ),
    "compiled": (
        "Eager mode raises nothing, because backward never visits the saving line. `torch.compile` prepares "
        "a backward pass for every tensor that leaves its graph, and for that it needs the old values."
    ),
}


def _out_of_place(write: Write) -> str:
    name, text = write.operator or "", write.site.location.text if write.site.location else ""
    if write.target == "out":
        return "Go out of place: drop `out=` here, so that the result gets memory of its own."
    if name in _FILLS and write.target == "slice":
        return (
            "Go out of place: collect the pieces in a list and `torch.stack` them, or clone the tensor "
            "before you assign into it. All slices of a tensor share one version counter."
        )
    if write.target == "slice":
        return (
            "Clone the whole tensor before this line (`a = a.clone()`), or clone the slice where it is read. "
            "Writing `a[i] = a[i] * b` in place of `a[i] *= b` does not help: that writes to `a` too."
        )
    if name in _FILLS or not name.endswith("_") or name.startswith("_"):
        return _CLONE
    if (sign := _OPERATORS.get(name)) and f"{sign}=" in text:
        return f"Go out of place: replace `a {sign}= b` with `a = a {sign} b`, or write to a clone."
    if name not in text and ("inplace" in text or write.site.module):
        return f"Go out of place: set `inplace=False` where `{name}` is called, or clone its input."
    return f"Go out of place: replace `{name}` with `{name[:-1]}` and keep its result, or write to a clone."


def _is_update(write: Write) -> bool:
    return write.site.in_optimizer or (write.operator or "").startswith("_fused_")


def _fix(damage: Damage) -> str:
    write = damage.write
    if damage.route in _FIXES:
        return _FIXES[damage.route]
    if damage.carried and write and (_is_update(write) or write.target == "parameter"):
        return (
            "Detach the carried state (`state = state.detach()`) before the next iteration, "
            "and drop `retain_graph=True`. Gradients then stop at the start of each iteration. For them to "
            "reach further back, add up the losses, and run backward and the step once."
        )
    if write is None:
        return _CLONE
    if _is_update(write):
        return _MOVE_STEP
    if "batch_norm" in (write.operator or ""):
        return "Run backward before the next call in training mode, or put the layer in eval mode for both."
    if write.target == "parameter":
        return (
            "Compute with a clone of the weight, which keeps every value as it is. If you move the update "
            "after backward instead, the lines in between will see the old weight."
        )
    if damage.route == "rebound":
        return "Move the assignment after backward, or bind the name to a new tensor and leave `.data` alone."
    if write.operator is None and damage.route != "counted":
        return (
            "Clone the tensor so that it owns its memory (`torch.from_numpy(a).clone()`), or use a new array."
        )
    if damage.route == "uncounted":
        return "Drop `.data`, and go out of place or write to a clone. Move a weight update after backward."
    if damage.route == "replay":
        return "Move the write after backward and out of the checkpoint, or give the checkpoint a clone."
    return _out_of_place(write)


def _why_counted(damage: Damage) -> str:
    write = damage.write
    if write and damage.carried and (_is_update(write) or write.target == "parameter"):
        return (
            "Backward reached into an earlier iteration's graph, through state that was carried over. "
            "The weights saved there have been updated since."
        )
    if write and _is_update(write):
        return "The optimizer updated a weight in place while a graph that saved it still awaited backward."
    shared = write is not None and write.target == "detached"
    return (
        "Backward needs this tensor as it was when it was saved, and the write moved its version counter."
        + (" Neither `detach()` nor `no_grad` makes a copy, so such writes count too." if shared else "")
    )


def _why(damage: Damage) -> str:
    write = damage.write
    if damage.route == "counted":
        return _why_counted(damage)
    if damage.route in _WHYS:
        return _WHYS[damage.route]
    if damage.route in _UNCHECKED:
        cause = _UNCHECKED[damage.route]
    elif write is None or write.operator is None:
        cause = "The write came from outside PyTorch, as through a NumPy array that shares the memory."
    elif write.operator.startswith("_fused_"):
        cause = "A fused optimizer writes the weights without moving their version counters."
    elif "batch_norm" in write.operator:
        cause = "BatchNorm updates its running statistics without moving their version counters."
    else:
        cause = "The write went through an alias with a version counter of its own, such as `.data`."
    return f"{cause} So backward used the new values in place of the saved ones."


def depends_on_intent(damage: Damage) -> bool:
    """Whether the cure is to train differently, which only the author can decide."""
    return damage.carried or (damage.write is not None and _is_update(damage.write))


def without_a_patch(finding: Finding) -> Finding:
    """Moving a write to new memory has not been checked here, so the advice says when it is safe."""
    if not re.search(r"[Gg]o out of place|[Ww]rite to a clone|Clone the whole", finding.fix):
        return finding
    caution = (
        "That keeps your values only if no other code relies on this write, through another name for the "
        "tensor or another call of the same layer or function. If some does, hand it the new tensor too."
    )
    return replace(finding, fix=f"{finding.fix} {caution}")


def write_event(write: Write | None) -> Event:
    if write is None:
        return Event("overwritten", None)
    return Event("overwritten", write.site.location, write.position, write.site.module, write.operator)


def finding_of(damage: Damage, needed: Event) -> Finding:
    held = damage.held
    site, was_saved = held.site, damage.route not in ("gradient", "unrecorded")
    saved = Event(
        "read" if damage.route == "replay" else "saved",
        site.location,
        held.position,
        site.module,
        None,
        held.version,
    )
    return Finding(
        kind="version" if damage.route in RAISING else "silent",
        timeline=(*[saved] * was_saved, write_event(damage.write), needed),
        shape=held.shape,
        dtype=dtype_name(held.dtype),
        saved_version=held.version if was_saved else None,
        found_version=damage.found_version,
        explanation=_why(damage),
        fix=_fix(damage),
    )
