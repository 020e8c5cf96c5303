"""Views of autograd's, TorchScript's and torch.compile's graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from labkit.graphs import AutogradGraph, CompiledGraph, JitGraph
from labkit.graphs.autograd import LISTED_NODES, BackwardNode, SavedTensor
from labkit.graphs.compiled import CapturedGraph
from labkit.graphs.dag import GRAPHS_DRAWN, NODE_LIMIT, Kind, Node
from labkit.graphs.torchscript import Stage
from labkit.units import format_bytes
from labkit.views.base import figure, html, render
from labkit.views.charts import label, new_figure
from labkit.views.colours import PALETTE
from labkit.views.drawing import draw

_GROUPS_SHOWN = 8


def _render(part: str, **context: Any) -> str:
    return render("graph.html", part=part, draw=draw, node_limit=NODE_LIMIT, **context)


def _saved_lines(tensor: SavedTensor) -> list[str]:
    if not tensor.description:
        return [f"{tensor.name}: {tensor.state}"]
    dtype = tensor.description.partition("[")[0]
    line = f"{tensor.name}: {format_bytes(tensor.bytes)}{'' if dtype == 'float32' else f' {dtype}'}"
    if tensor.stale:
        return [line, f"STALE: v{tensor.version}, saved at v{tensor.saved_version}"]
    return [f"{line}, v{tensor.version}" if tensor.state == "ok" else f"{line}, {tensor.state}"]


def _box(node: BackwardNode) -> Node:
    if node.leaf is not None:
        name, bracket, shape = node.leaf.rpartition("[")
        name, _, dtype = name.rpartition(" ")
        return Node(name, "input", details=(dtype + bracket + shape,))
    kind: Kind = "op"
    if any(tensor.state != "freed" for tensor in node.saved):
        kind = "stale" if any(tensor.stale for tensor in node.saved) else "saves"
    # A box has room for a few lines, and the stale and the large tensors matter most.
    saved = sorted(node.saved, key=lambda tensor: (not tensor.stale, -tensor.bytes))
    details = tuple(line for tensor in saved[:20] for line in _saved_lines(tensor))
    return Node(node.name, kind, node.inputs, details, node.location)


@html.register
def _autograd_html(graph: AutogradGraph) -> str:
    nodes, groups = list(map(_box, graph.nodes)), graph.by_module if len(graph.nodes) > LISTED_NODES else ()
    return _render("_autograd_graph.html", graph=graph, nodes=nodes, groups=groups, most_groups=_GROUPS_SHOWN)


@html.register
def _jit_html(graph: JitGraph) -> str:
    return _render("_jit_graph.html", graph=graph)


@html.register
def _compiled_html(graph: CompiledGraph) -> str:
    return _render("_compiled_graph.html", graph=graph, drawn=GRAPHS_DRAWN)


@html.register
def _stage_html(stage: Stage) -> str:
    return _render("_one_graph.html", graph=stage, title=f"TorchScript graph, {stage.name}", language="text")


@html.register
def _captured_html(graph: CapturedGraph) -> str:
    return _render("_one_graph.html", graph=graph, title=f"FX graph of {graph.function}", language="python")


def _stacked(title: str, unit: str, rows: Sequence[str], parts: Mapping[str, Sequence[float]]) -> go.Figure:
    chart = new_figure(title, unit, height=170 + 30 * len(rows))
    for (name, values), colour in zip(parts.items(), PALETTE, strict=False):
        chart.add_bar(
            x=list(values), y=list(map(label, rows)), name=name, orientation="h", marker_color=colour
        )
    chart.update_layout(barmode="stack", bargap=0.35, showlegend=len(parts) > 1, legend_traceorder="normal")
    return chart.update_yaxes(autorange="reversed", type="category")


@figure.register
def _autograd_figure(graph: AutogradGraph) -> go.Figure:
    held: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    for tensor in graph.saved:
        held[tensor.leaf][tensor.node] += tensor.held_bytes
    rows = [name for name, _ in (held[False] + held[True]).most_common()]
    unit, size = ("MiB", 2**20) if graph.saved_bytes >= 2**22 else ("KiB", 2**10)
    parts = {
        name: [held[leaf][row] / size for row in rows]
        for name, leaf in (("activations", False), ("parameters and leaves", True))
    }
    title = f"Saved for the backward pass, by kind of node: {format_bytes(graph.saved_bytes)}"
    return _stacked(title, f"memory kept alive ({unit})", rows, parts)


@figure.register
def _jit_figure(graph: JitGraph) -> go.Figure:
    stages = graph.stages.values()
    parts = {
        "run alone": [sum(node.kind == "op" for node in stage.nodes) for stage in stages],
        "in a fusion group": [sum(len(group.operators) for group in stage.fusion_groups) for stage in stages],
    }
    title = f"TorchScript graph of {graph.name}{' (inspect-only)' * graph.inspect_only}: {graph.summary}"
    return _stacked(title, "tensor operators", list(graph.stages), parts)


@figure.register
def _compiled_figure(graph: CompiledGraph) -> go.Figure:
    rows = [f"graph {number}: {captured.function}" for number, captured in enumerate(graph.graphs)]
    parts = {"operators": [len(captured.operators) for captured in graph.graphs]}
    return _stacked(f"torch.compile of {graph.name}: {graph.summary}", "operators captured", rows, parts)
