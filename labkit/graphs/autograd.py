"""`autograd_graph`: the backward nodes behind a tensor, and the tensors that they keep alive."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from labkit.core.frames import Location, user_frame
from labkit.core.results import Result, TooLarge, with_text_only_of
from labkit.core.trees import describe, tensor_bytes, tensors_in
from labkit.graphs.attribution import folded_names, modules_of_nodes
from labkit.graphs.dag import frames_in, innermost, lines_drawn
from labkit.graphs.weights import Weights
from labkit.internals import nodes as internals
from labkit.internals.tensors import storage_key, version
from labkit.units import format_bytes, listed, plural, text_table

MOST_NODES = 300_000  # the result takes about 2 KB for each
LISTED_NODES = 60  # a larger graph prints as a summary
_ROWS, _INPUTS = 12, 8

_STATES = {
    "freed": "freed by backward()",
    "hooked": "packed by a hook, so its version is not checked",
    "unchecked": "its version could not be checked",
}


@dataclass(frozen=True)
class SavedTensor:
    """A tensor that `node` needs for its gradient, under the name that its formula gives it.

    `state` is "ok", "stale" (written to since it was saved), "freed", "hooked" or "unchecked".
    `held_bytes` is the storage that it keeps alive: 0 if an earlier node holds the same storage.
    `leaf` says that it is no activation: it belongs to a parameter, frozen or not, to a buffer, or to another
    leaf that requires a gradient. Such a storage would be alive anyway, unless `cast` says that it is a copy
    in another dtype.
    """

    node: str
    name: str
    state: internals.State
    description: str = ""
    bytes: int = 0
    version: int | None = None
    saved_version: int | None = None
    held_bytes: int = 0
    leaf: bool = False
    cast: bool = False

    @property
    def stale(self) -> bool:
        return self.state == "stale"

    @property
    def status(self) -> str:
        if self.stale:
            return f"STALE: saved at version {self.saved_version}, now {self.version}"
        return _STATES.get(self.state, f"version {self.version}")


@dataclass(frozen=True)
class BackwardNode:
    """`inputs` are the positions of the nodes that this one passes gradients to.

    `leaf` names the tensor that an AccumulateGrad fills. `location` is known under `detect_anomaly`.
    `module` is inferred from the names of the weights around the node.
    """

    name: str
    inputs: tuple[int, ...]
    saved: tuple[SavedTensor, ...] = ()
    leaf: str | None = None
    location: Location | None = None
    module: str = ""


@dataclass(frozen=True)
class Group:
    """The nodes of one module and its repeats, as in "layers.*.mlp", or else those of one kind."""

    name: str
    nodes: int
    activation_bytes: int
    weight_bytes: int


@dataclass(frozen=True, repr=False)
class AutogradGraph(Result):
    """A snapshot that holds no tensor. `nodes` are in the order of the forward pass."""

    nodes: tuple[BackwardNode, ...]
    notes: tuple[str, ...] = ()

    def as_shown(self) -> Self:
        return with_text_only_of(lines_drawn(self.nodes), self)

    @property
    def saved(self) -> tuple[SavedTensor, ...]:
        return tuple(tensor for node in self.nodes for tensor in node.saved)

    @property
    def stale(self) -> tuple[SavedTensor, ...]:
        return tuple(tensor for tensor in self.saved if tensor.stale)

    @property
    def saved_bytes(self) -> int:
        """Memory that the graph keeps alive. A storage counts once, and in full even if a view was saved."""
        return sum(tensor.held_bytes for tensor in self.saved)

    @property
    def activation_bytes(self) -> int:
        """`saved_bytes` without weights, buffers, their cast copies, and leaves that require a gradient."""
        return sum(tensor.held_bytes for tensor in self.saved if not tensor.leaf)

    @property
    def cast_bytes(self) -> int:
        """Copies of weights in another dtype, which take memory but do not grow with the batch."""
        return sum(tensor.held_bytes for tensor in self.saved if tensor.cast)

    @property
    def summary(self) -> str:
        kept = sum(tensor.state != "freed" for tensor in self.saved)
        text = f"{plural(len(self.nodes), 'node')}, {plural(kept, 'saved tensor')}"
        held = [f"{format_bytes(self.activation_bytes)} of activations"]
        if weights := self.saved_bytes - self.activation_bytes - self.cast_bytes:
            held.append(f"{format_bytes(weights)} of weights and other leaves")
        if self.cast_bytes:
            held.append(f"{format_bytes(self.cast_bytes)} of weights cast to another dtype")
        text += f" holding {listed(held)}" if kept else ""
        return f"{text}, {len(self.stale)} stale" if self.stale else text

    @property
    def by_module(self) -> tuple[Group, ...]:
        """Most activation bytes first."""
        members: defaultdict[str, list[BackwardNode]] = defaultdict(list)
        folded = folded_names({node.module for node in self.nodes})
        for node in self.nodes:
            members[folded[node.module] or node.name].append(node)
        groups = []
        for name, nodes in members.items():
            saved = [tensor for node in nodes for tensor in node.saved]
            activations = sum(tensor.held_bytes for tensor in saved if not tensor.leaf)
            weights = sum(tensor.held_bytes for tensor in saved if tensor.leaf)
            groups.append(Group(name, len(nodes), activations, weights))
        return tuple(sorted(groups, key=lambda group: (-group.activation_bytes, -group.weight_bytes)))

    def table(self, most: int | None = None) -> str:
        """A row for each node, or for the first `most` of them."""
        rows = []
        for number, node in enumerate(self.nodes[:most]):
            inputs = ", ".join(map(str, node.inputs[:_INPUTS]))
            inputs += f" and {len(node.inputs) - _INPUTS:,} more" * (len(node.inputs) > _INPUTS)
            head = [number, f"{node.name} {node.leaf or ''}", inputs]
            saved = [
                [f"{t.name} {t.description}", format_bytes(t.bytes) if t.description else "", t.status]
                for t in node.saved[:most]
            ]
            for position, cells in enumerate(saved or [["", "", ""]]):
                rows.append([*(head if position == 0 else ["", "", ""]), *cells])
        return text_table(["#", "node", "gradient to", "saves", "size", "state"], rows)

    @property
    def text(self) -> str:
        return self.table()

    def _overview(self) -> list[str]:
        groups = self.by_module
        rows = [
            [g.name, f"{g.nodes:,}", format_bytes(g.activation_bytes), format_bytes(g.weight_bytes)]
            for g in groups[:_ROWS]
        ]
        return [
            *(f"  {t.node} saves {t.name} {t.description}, {t.status}" for t in self.stale[:_ROWS]),
            text_table(["module or kind of node", "nodes", "activations", "weights"], rows),
            f"{len(groups) - _ROWS:,} smaller groups are in .by_module. " * (len(groups) > _ROWS)
            + "Every node is in .text.",
        ]

    def __repr__(self) -> str:
        body = [self.table(LISTED_NODES)] if len(self.nodes) <= LISTED_NODES else self._overview()
        return "\n".join([f"Autograd graph: {self.summary}", *self.notes, *body])


def autograd_graph(tensor: Any, *, names: nn.Module | Mapping[str, Any] | None = None) -> AutogradGraph:
    """The graph that `tensor.backward()` would run. A tuple, list or dict of tensors is taken as well.

    Leaves are named after the caller's global variables, or after `names`: a module, or a mapping from
    names to tensors and modules. Looking changes nothing. A tensor with no graph raises a `ValueError`
    that says why it has none.
    """
    order = internals.nodes_behind(_roots(tensor))
    if len(order) > MOST_NODES:
        raise TooLarge("autograd_graph", f"{MOST_NODES:,} nodes")
    position = {node: index for index, node in enumerate(order)}
    leaves = {node: node.variable for node in order if internals.is_accumulator(node)}
    labels = _labels(names)
    leaf_storages = {storage_key(leaf) for leaf in leaves.values()}
    modules = modules_of_nodes(order, {node: labels.get(id(leaf), "") for node, leaf in leaves.items()})
    counted: set[int] = set()
    weights = Weights()
    nodes = []
    for node in order:
        name = node.name().removeprefix("torch::autograd::")
        inputs = tuple(position[source] for source, _ in node.next_functions if source is not None)
        saved = tuple(_saved(name, slot, counted, leaf_storages, weights) for slot in internals.slots(node))
        leaf = leaves.get(node)
        label = None if leaf is None else f"{labels.get(id(leaf), 'leaf')} {describe(leaf)}"
        nodes.append(BackwardNode(name, inputs, saved, label, _location(node), modules[node]))
    hidden = sorted({nodes[position[node]].name for node in order if internals.hides_its_slots(node)})
    return AutogradGraph(tuple(nodes), _notes(nodes, hidden))


def _roots(result: Any) -> list[Any]:
    tensors = tensors_in(result)
    if not tensors:
        raise TypeError(
            f"autograd_graph needs a tensor, and got a {type(result).__name__}. Run the forward pass and "
            "pass its result, as in autograd_graph(model(x)), before any .item() or .numpy()."
        )
    roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    if not roots:
        raise ValueError(f"This tensor has no autograd graph: {_why_no_graph(tensors[0])}")
    return roots


def _why_no_graph(tensor: Tensor) -> str:
    if tensor.is_inference():
        return "it was made under torch.inference_mode(), which records nothing. Compute it outside that."
    if tensor.requires_grad:
        return "it is a leaf, where a graph starts. Pass something computed from it, such as the loss."
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return f"a {tensor.dtype} tensor cannot have a gradient. Pass the floating-point value it came from."
    if not torch.is_grad_enabled():
        return "gradients are switched off here, as under torch.no_grad(). Compute it outside that block."
    return (
        "it does not require a gradient. Either none of its inputs did (call .requires_grad_() on one), "
        "or it was computed under torch.no_grad(), or it went through .detach() or .data."
    )


def _labels(names: nn.Module | Mapping[str, Any] | None) -> dict[int, str]:
    if isinstance(names, nn.Module):
        return {id(parameter): name for name, parameter in names.named_parameters()}
    if names is None:
        caller = user_frame()
        # Reading a function's locals would keep its variables alive for longer, so only globals are used.
        names = {k: v for k, v in (caller.f_globals if caller else {}).items() if not k.startswith("_")}
    labels: dict[int, str] = {}
    # A module may also be known by a name of its own. Its path in the whole model says more.
    for name, value in sorted(names.items(), key=lambda item: -_size(item[1])):
        if isinstance(value, nn.Module):
            for path, parameter in value.named_parameters(name):
                labels.setdefault(id(parameter), path)
        elif isinstance(value, Tensor):
            labels[id(value)] = name
    return labels


def _size(value: Any) -> int:
    return sum(1 for _ in value.modules()) if isinstance(value, nn.Module) else 0


def _saved(
    node: str, slot: internals.Slot, counted: set[int], leaf_storages: set[int], weights: Weights
) -> SavedTensor:
    tensor = slot.tensor
    if tensor is None:
        return SavedTensor(node, slot.name, slot.state)
    key = storage_key(tensor)
    storage = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else _sparse_bytes(tensor)
    held = 0 if key in counted else storage
    counted.add(key)
    size = tensor_bytes(tensor) if tensor.layout == torch.strided else storage
    versions = version(tensor), slot.saved_version
    leaf = key in leaf_storages or weights.hold(tensor)
    cast = not leaf and weights.were_cast_to(tensor)
    return SavedTensor(
        node, slot.name, slot.state, describe(tensor), size, *versions, held, leaf or cast, cast
    )


def _sparse_bytes(tensor: Tensor) -> int:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return tensor_bytes(tensor.indices()) + tensor_bytes(tensor.values())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(map(tensor_bytes, (tensor.crow_indices(), tensor.col_indices(), tensor.values())))
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return sum(map(tensor_bytes, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())))
    return tensor_bytes(tensor)


def _location(node: Any) -> Location | None:
    return innermost(frames_in("".join(node.metadata.get("traceback_", ()))))


def _notes(nodes: list[BackwardNode], hidden: list[str]) -> tuple[str, ...]:
    states = {tensor.state for node in nodes for tensor in node.saved}
    notes = []
    if "stale" in states:
        notes.append("A saved tensor was overwritten, so `backward()` will fail. `blame` finds the line.")
    if "freed" in states:
        notes.append("backward() has freed the saved tensors. Look before it, or pass retain_graph=True.")
    if "hooked" in states:
        notes.append("Hooks (checkpointing, offloading) packed some tensors. What they kept is shown.")
    if hidden:
        notes.append(f"Python cannot see what these nodes save, so it is not counted: {', '.join(hidden)}.")
    return tuple(notes)
