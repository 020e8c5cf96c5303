"""Where the boxes and edges of a drawn graph go."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import igraph

from labkit.graphs.dag import Node
from labkit.units import plural

Point = tuple[float, float]
_LAYER_GAP, _BOX_GAP, _SWEEPS, _MANY_INPUTS = 22, 10, 12, 8


@dataclass(frozen=True)
class Layout:
    """Points are (along the flow, across it). A route leads from one box's edge to another's."""

    centres: list[Point]
    routes: list[list[Point]]
    length: float
    breadth: float


def folded(nodes: Sequence[Node], limit: int) -> list[Node]:
    """At most about `limit` nodes: the two ends and whatever is marked. Each run between is one box."""
    # Graphs list all their inputs first. Each belongs with its first user, and is folded with it.
    first_use = {source: i for i, node in reversed(list(enumerate(nodes))) for source in node.inputs}
    order = sorted(range(len(nodes)), key=lambda i: (i if nodes[i].inputs else first_use.get(i, i), i))
    kept = set(order)
    if len(nodes) > limit:
        marked = [i for i in order if nodes[i].kind in ("stale", "fused")][: limit // 5]
        ends = (limit - 2 * len(marked) - 1) // 2
        kept = {*order[:ends], *marked, *order[-ends:]}
    runs: list[list[int]] = []
    for shown, group in itertools.groupby(order, kept.__contains__):
        run = list(group)
        runs += [[i] for i in run] if shown else [run]
    position = {i: place for place, run in enumerate(runs) for i in run}
    result = []
    for place, run in enumerate(runs):
        sources = dict.fromkeys(position[source] for i in run for source in nodes[i].inputs)
        node = nodes[run[0]] if run[0] in kept else Node(f"{plural(len(run), 'node')} folded", "folded")
        result.append(dataclasses.replace(node, inputs=tuple(s for s in sources if s != place)))
    return result


def _layers(nodes: Sequence[Node]) -> list[int]:
    """Each node sits just before its first user, which keeps a weight beside the layer that uses it."""
    depth = [0] * len(nodes)
    for index in reversed(range(len(nodes))):
        for source in nodes[index].inputs:
            depth[source] = max(depth[source], depth[index] + 1)
    used = {source for node in nodes for source in node.inputs}
    deepest = max(depth)
    layers = [deepest - steps for steps in depth]
    for index, node in enumerate(nodes):
        if index not in used:
            layers[index] = max((layers[source] + 1 for source in node.inputs), default=0)
    return layers


def _spread(wanted: list[float], sizes: list[float]) -> list[float]:
    """The centres nearest to `wanted` that keep their order and do not overlap (isotonic regression)."""
    gaps = ((a + b) / 2 + _BOX_GAP for a, b in itertools.pairwise(sizes))
    offsets = list(itertools.accumulate(gaps, initial=0.0))
    pools: list[list[float]] = []
    for centre, offset in zip(wanted, offsets, strict=True):
        pools.append([centre - offset])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    shifts = [shift for pool in pools for shift in [fmean(pool)] * len(pool)]
    return [shift + offset for shift, offset in zip(shifts, offsets, strict=True)]


def _across(layers: list[int], sizes: list[float], edges: list[tuple[int, int]]) -> list[float]:
    """igraph orders each layer so that few edges cross. It knows no sizes, so boxes are spaced here."""
    graph = igraph.Graph(len(layers), edges, directed=True)
    ranks = [x for x, _ in graph.layout_sugiyama(layers=layers, maxiter=30).coords]
    ordered = sorted(range(len(layers)), key=lambda vertex: (layers[vertex], ranks[vertex]))
    rows = [list(row) for _, row in itertools.groupby(ordered, layers.__getitem__)]
    across = [0.0] * len(layers)

    def pull(in_order: list[list[int]], towards: list[list[int]], strength: float) -> None:
        for row in in_order:
            wanted = [strength * fmean(across[other] for other in towards[v] or [v]) for v in row]
            for vertex, centre in zip(row, _spread(wanted, [sizes[v] for v in row]), strict=True):
                across[vertex] = centre

    neighbours, sources = graph.get_adjlist("all"), graph.get_adjlist("in")
    for sweep in range(_SWEEPS):
        # A strength below 1 draws towards the middle, or a deep graph would wander off to one side.
        pull(rows[:: -1 if sweep % 2 else 1], neighbours, 0.97)
    pull(rows, [before if len(before) == 1 else [] for before in sources], 1)  # Straighten the chains.
    start = min(centre - size / 2 for centre, size in zip(across, sizes, strict=True))
    return [centre - start for centre in across]


def lay_out(nodes: Sequence[Node], sizes: Sequence[Point]) -> Layout:
    """Sugiyama's layered layout, for boxes of the given (length, breadth). Inputs come before their users."""
    layers, breadths = _layers(nodes), [breadth for _, breadth in sizes]
    lengths = [0.0] * (max(layers) + 1)
    for layer, (length, _) in zip(layers, sizes, strict=True):
        lengths[layer] = max(lengths[layer], length)
    # A long edge gets a waypoint in each layer that it passes. Edges from one node share theirs, and so do
    # the edges into a node with many inputs, such as a `stack`.
    waypoints: dict[tuple[int, int], int] = {}
    paths = []
    for target, node in enumerate(nodes):
        for source in node.inputs:
            owner = ~target if len(node.inputs) > _MANY_INPUTS else source
            passed = [(owner, layer) for layer in range(layers[source] + 1, layers[target])]
            for key in passed:
                if key not in waypoints:
                    waypoints[key] = len(layers)
                    layers.append(key[1])
                    breadths.append(0)
            paths.append([source, *(waypoints[key] for key in passed), target])
    edges = list(dict.fromkeys(step for path in paths for step in itertools.pairwise(path)))
    across = _across(layers, breadths, edges)
    starts = list(itertools.accumulate((length + _LAYER_GAP for length in lengths), initial=0.0))

    def point(vertex: int, offset: float) -> Point:
        return starts[layers[vertex]] + lengths[layers[vertex]] / 2 + offset, across[vertex]

    routes = []
    for path in paths:
        # Edges bend only between layers, where there is no box to run into.
        route = [point(v, side * lengths[layers[v]] / 2) for v in path for side in (-1, 1)]
        route[0], route[-1] = point(path[0], sizes[path[0]][0] / 2), point(path[-1], -sizes[path[-1]][0] / 2)
        routes.append(route)
    breadth = max(centre + size / 2 for centre, size in zip(across, breadths, strict=True))
    return Layout([point(i, 0) for i in range(len(nodes))], routes, starts[-1] - _LAYER_GAP, breadth)
