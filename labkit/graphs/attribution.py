"""Which module made a backward node, inferred from the names of the weights around it.

A finished graph does not record its modules. But a node that uses `h.0.attn.qkv.weight` belongs to
`h.0.attn.qkv`, and one that runs between that and `h.0.attn.proj` most likely belongs to `h.0.attn`.
"""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from labkit.internals.nodes import is_accumulator, position_of

_REARRANGING = {"T", "Transpose", "Permute", "View", "Expand", "ToCopy"}


def folded_names(modules: set[str]) -> dict[str, str]:
    """The same name for each of a model's repeated blocks: "h.3" becomes "h.*", and "h.3.mlp" "h.*.mlp"."""
    blocks = {module[: dot.start()] for module in modules for dot in re.finditer(r"\.", module)}
    return {m: re.sub(r"(?<![^.])\d+(?=\.)", "*", m + "." * (m in blocks)).removesuffix(".") for m in modules}


def _common(a: str, b: str) -> str:
    return ".".join(os.path.commonprefix([a.split("."), b.split(".")]))


def modules_of_nodes(order: list[Any], weights: Mapping[Any, str]) -> dict[Any, str]:
    """`order` has each node after its parents, and `weights` names the tensor of each accumulator."""
    # A weight stays a weight when it is only transposed or cast, so the node that meets data claims it.
    weight_of = {node: name.rpartition(".")[0] for node, name in weights.items() if "." in name}
    modules = dict.fromkeys(order, "") | weight_of
    for node in order:
        parents = [parent for parent, _ in node.next_functions]
        if owners := [weight_of[parent] for parent in parents if parent in weight_of]:
            modules[node] = owners[0]
            if node.name().partition("Backward")[0] in _REARRANGING:
                weight_of[node] = owners[0]
    ran = sorted((node for node in order if not is_accumulator(node)), key=position_of)
    anchors = [index for index, node in enumerate(ran) if modules[node]]
    for first, last in itertools.pairwise(anchors):
        between = _common(modules[ran[first]], modules[ran[last]])
        modules |= dict.fromkeys(ran[first + 1 : last], between)
    return modules
