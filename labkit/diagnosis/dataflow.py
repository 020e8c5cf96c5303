"""Follows tensors from operator to operator, to find work that was repeated, oversized or thrown away.

The profiler gives no values, only the address of each tensor's memory. So each content gets a number, and
an operator that meets the same numbers twice has computed the same result twice.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from labkit.core.frames import Line
from labkit.diagnosis.operators import family_of
from labkit.diagnosis.places import Place
from labkit.internals.operator_log import TensorSeen
from labkit.units import format_bytes, format_share

LARGE_BYTES = 2**19
MUCH = 8  # times more, or less
_UNREPEATABLE = re.compile(r"rand|normal|uniform|bernoulli|dropout|multinomial|exponential|empty|zeros|^set_")
_SELECTING = re.compile(r"select|slice|narrow|diagonal")
_SPLITTING = re.compile(r"unbind|split|chunk|unfold|as_strided")
_MOSTLY_ZEROS = {"diag": "diagonal", "diag_embed": "diagonal", "eye": "identity", "one_hot": "one-hot"}
_PLAIN_PRODUCTS = ("matmul", "mm", "bmm", "mv")


class Remark(NamedTuple):
    kind: str
    evidence: str
    line: Line  # where the cure belongs


@dataclass(eq=False)
class Run:
    """One call of an operator."""

    place: Place
    name: str
    inputs: Sequence[TensorSeen]
    on_gpu: bool = False


@dataclass(eq=False)
class _Content:
    number: int
    maker: Run | None = None
    nbytes: int = 0
    from_weights: bool = False
    zeros: str = ""  # "diagonal", if it is mostly zeros for that reason
    inflated: Remark | None = None
    selected: bool = False  # some view holds only a part of it
    varies: bool = False  # views of it at other offsets cannot be told apart
    read_bytes: int = 0
    readers: list[tuple[Run, int]] = field(default_factory=list)  # with the position among the inputs


class Dataflow:
    def __init__(self, weights: Collection[int]) -> None:
        self.remarks: dict[tuple[Place, str], Remark] = {}
        self._weights, self._numbers = weights, itertools.count()
        self._contents: dict[int, _Content] = {}
        self._runs: dict[int, list[Run]] = defaultdict(list)

    def _remark(self, run: Run, kind: str, evidence: str, line: Line | None = None) -> Remark:
        return self.remarks.setdefault((run.place, run.name), Remark(kind, evidence, line or run.place.line))

    def _content(self, tensor: TensorSeen) -> _Content:
        if tensor.pointer not in self._contents:
            if not tensor.shape and tensor.pointer not in self._weights:  # a Python number, most likely
                return _Content(-1)
            self._contents[tensor.pointer] = _Content(
                next(self._numbers), from_weights=tensor.pointer in self._weights
            )
        return self._contents[tensor.pointer]

    def ran(self, run: Run, written: Sequence[TensorSeen], others: int, outputs: dict[int, int]) -> None:
        """`outputs` has the bytes of each block that the operator allocated and left alive."""
        contents = [self._content(tensor) for tensor in run.inputs]
        family = family_of(run.name)
        if run.name == "lift_fresh":  # from a list or from NumPy, at an address that may have been in use
            self._contents[run.inputs[0].pointer] = _Content(next(self._numbers))
            return
        if not outputs and not written and family in ("view", "move"):
            for content in contents:
                content.selected |= bool(_SELECTING.match(run.name))
                content.varies |= content.selected or bool(_SPLITTING.search(run.name))
            return
        made = sum(outputs.values())
        takes_a_part = run.name in ("diag", "trace", "index", "index_select")
        for position, (tensor, content) in enumerate(zip(run.inputs, contents, strict=True)):
            content.selected |= takes_a_part
            content.read_bytes += min(made, tensor.nbytes) if takes_a_part else tensor.nbytes
            content.readers += [(run, position)][: 2 - len(content.readers)]

        from_weights = any(content.from_weights for content in contents)
        # NumPy or another thread may have refilled a buffer on the host since it was last sent to the GPU.
        is_upload = run.on_gpu and any(tensor.shape and tensor.is_on_the_host for tensor in run.inputs)
        if is_upload or _UNREPEATABLE.search(run.name) or any(content.varies for content in contents):
            number = next(self._numbers)
        else:
            number = hash(
                (run.name, others, *((c.number, t.shape) for c, t in zip(contents, run.inputs, strict=True)))
            )
            if not from_weights and not run.place.in_layer and (outputs or written):
                self._runs[number].append(run)
        inflated = self._check_sizes(run, contents, made)
        zeros = _MOSTLY_ZEROS.get(run.name, "") if made > sum(t.nbytes for t in run.inputs) else ""
        zeros = zeros or (contents[0].zeros if contents and run.name in ("to", "type_as", "mul") else "")
        for pointer, nbytes in outputs.items():
            self._contents[pointer] = _Content(number, run, nbytes, from_weights, zeros, inflated)
        for content in map(self._content, written):
            content.number, content.from_weights = number, from_weights

    def _check_sizes(self, run: Run, contents: list[_Content], made: int) -> Remark | None:
        """Returns the remark that the operator's result inherits, if that is an oversized one."""
        family = family_of(run.name)
        if family == "product":
            for tensor, content in zip(run.inputs, contents, strict=True):
                if content.zeros and content.maker:
                    text = (
                        f"It multiplies by a {content.zeros} matrix of shape {list(tensor.shape)}, which "
                        "is almost all zeros."
                    )
                    self.remarks[run.place, run.name] = Remark(
                        "needless arithmetic", text, content.maker.place.line
                    )
        if run.name == "cat" and any(
            c.maker and (c.maker.place, c.maker.name) == (run.place, "cat") for c in contents
        ):
            self._remark(run, "growing tensor", "Each `cat` copies all that the ones before it collected.")
        if run.place.in_layer or family == "layer":
            return None
        if inherited := next((content.inflated for content in contents if content.inflated), None):
            self._remark(run, *inherited)
            return inherited if MUCH * made > max(tensor.nbytes for tensor in run.inputs) else None
        read = sum(tensor.nbytes for tensor in run.inputs)
        spreads = family == "pointwise" or run.name in (
            "repeat",
            "tile",
            "repeat_interleave",
            "contiguous",
            "one_hot",
        )
        if spreads and made >= max(LARGE_BYTES, MUCH * read) and run.inputs:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in run.inputs if tensor.shape)
            text = (
                f"`{run.name}` turns {format_bytes(read)} of input, of shape {shapes}, into "
                f"{format_bytes(made)}."
            )
            return self._remark(run, "oversized temporary", text)
        return None

    def freed(self, pointer: int) -> None:
        """Only now is it known all that read this memory."""
        content = self._contents.pop(pointer, None)
        if content is None or (run := content.maker) is None or not content.readers:
            return
        used = content.read_bytes / content.nbytes
        if (
            content.selected
            and MUCH * used <= 1
            and family_of(run.name) != "layer"
            and content.nbytes > 2**14
        ):
            text = (
                f"`{run.name}` computes {format_bytes(content.nbytes)}, of which {format_share(used)} is "
                "ever read."
            )
            self._remark(run, "unused result", text)
        elif len(content.readers) == 1 and (ratio := _reordering_saves(run, *content.readers[0])) >= MUCH / 2:
            text = (
                f"Its two matrix products take {ratio:,.0f} times the arithmetic that the other order would."
            )
            for product in (run, content.readers[0][0]):
                self._remark(product, "order of products", text, run.place.line)

    def finish(self) -> dict[tuple[Place, str], Remark]:
        for runs in self._runs.values():
            for run in runs if len(runs) > 1 else ():
                text = f"`{run.name}` runs again and again on the same tensors, with the same result."
                self.remarks[run.place, run.name] = Remark("repeated constant work", text, run.place.line)
        return self.remarks


def _reordering_saves(first: Run, second: Run, position: int) -> float:
    """How many times more multiplications (AB)C takes than A(BC), or C(AB) than (CA)B."""
    if not all(run.name in _PLAIN_PRODUCTS and len(run.inputs) == 2 for run in (first, second)):
        return 1
    a, b = (tensor.shape for tensor in first.inputs)
    other = second.inputs[1 - position].shape
    if len(a) < 2 or len(b) < 2 or not other:
        return 1
    rows, inner, columns = a[-2], a[-1], b[-1]
    batches = max(math.prod(a[:-2]), math.prod(b[:-2]))
    # The number of vectors that the product AB is applied to, for each matrix of the batch.
    vectors = math.prod(other) / max((rows if position else columns) * batches, 1)
    return (rows * inner * columns + rows * columns * vectors) / max((rows + columns) * inner * vectors, 1)
