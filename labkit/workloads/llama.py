"""The language model that lesson 15 trains: a Llama of any size, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    hidden: int  # inside a block's MLP
    layers: int
    heads: int
    kv_heads: int  # of keys and values. Several heads of queries share each

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_width

    @property
    def parameters(self) -> int:
        """Of a `Llama`, whose embedding and head are two matrices."""
        block = self.width * (self.qkv_width + self.width + 3 * self.hidden + 2)
        return self.layers * block + self.width * (2 * self.vocabulary + 1)


SMALL = Sizes(2048, 128, 448, 4, 4, 1)
# The sizes of Llama 3.2 1B, whose own head shares the embedding's matrix, and of Llama 3.1 8B.
LLAMA_1B = Sizes(128_256, 2048, 8192, 16, 32, 8)
LLAMA_8B = Sizes(128_256, 4096, 14_336, 32, 32, 8)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.attention_norm, self.mlp_norm = nn.RMSNorm(sizes.width, 1e-5), nn.RMSNorm(sizes.width, 1e-5)
        self.qkv = nn.Linear(sizes.width, sizes.qkv_width, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.gate_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        sizes = self.sizes
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, sizes.head_width)).transpose(1, 2)
        qk, v = heads.split([sizes.heads + sizes.kv_heads, sizes.kv_heads], 1)
        qk = qk * cos + qk.roll(sizes.head_width // 2, -1) * sin
        q, k = qk.split([sizes.heads, sizes.kv_heads], 1)
        # Only some of a GPU's attention kernels can share heads themselves, and none of those takes float32.
        k, v = (t.repeat_interleave(sizes.heads // sizes.kv_heads, 1) for t in (k, v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.embed = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, 1e-5)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def features(self, tokens: Tensor, run: Callable[..., Tensor] | None = None) -> Tensor:
        """What the head gets. If `run` is given, each block is called as `run(block, *arguments)`."""
        x, half = self.embed(tokens), self.sizes.head_width // 2
        speeds = 500_000 ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(tokens.shape[1], device=x.device)[:, None] * speeds
        cos, sin = angles.cos().repeat(1, 2).to(x), torch.cat([-angles.sin(), angles.sin()], 1).to(x)
        for block in self.blocks:
            x = run(block, x, cos, sin) if run else block(x, cos, sin)
        return self.norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.features(tokens))
