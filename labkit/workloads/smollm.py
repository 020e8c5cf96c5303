"""The weights and the tokenizer of SmolLM2-135M-Instruct, for lesson 17, which holds the model's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.units import briefly
from labkit.workloads.llama import Sizes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = Sizes(49_152, 576, 1536, 30, 9, 3)

TEXT = (
    "The ferry leaves the harbour at seven in the morning, and in good weather it reaches the island two "
    "hours later. Most of the passengers are people who work there, so they sleep or read the news. In "
    "summer there are tourists too. They stand on the deck with their cameras and wait for the seals, which "
    "lie on the rocks near the lighthouse. The captain has made the same trip for thirty years. He says that "
    "no two days are alike, because the wind and the tide are never the same twice. When there is a storm, "
    "the ferry stays in the harbour, and the island has to wait for its bread, its milk and its letters. "
    "Nobody complains about that. The people who live there keep a week of food in the house, and they know "
    "that the sea decides when the next boat will come. On the first calm day, the whole village walks down "
    "to the pier to meet it, and the children are allowed to come late to school."
)


class Layer(NamedTuple):
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Any  # the matrices for queries, keys and values, one above the other
    out: Any
    gate_up: Any
    down: Any


class Weights(NamedTuple):
    """`head` is the same matrix as `embedding`, until `converted` makes another of it."""

    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Any

    @property
    def matrices(self) -> list[Any]:
        """All that a token is multiplied by."""
        return [*(matrix for layer in self.layers for matrix in layer[2:]), self.head]

    def converted(self, convert: Callable[[Tensor], Any]) -> Weights:
        """With `convert(matrix)` in place of each of `matrices`."""
        layers = [Layer(one.attention_norm, one.mlp_norm, *map(convert, one[2:])) for one in self.layers]
        return self._replace(layers=layers, head=convert(self.head))

    def to(self, device: torch.device) -> Weights:
        layers = [Layer(*(t.to(device) for t in layer)) for layer in self.layers]
        return Weights(embedding := self.embedding.to(device), layers, self.norm.to(device), embedding)

    def __repr__(self) -> str:
        return f"Weights of {len(self.layers)} layers"


class Download(NamedTuple):
    weights: Weights
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    why_random: str  # empty if these are the trained weights

    def chat(self, question: str) -> Tensor:
        """The tokens of a question, as a batch of one, in the form that the model was taught to answer."""
        return torch.tensor([self.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")])


def _trained(file: str) -> Weights:
    from safetensors import safe_open

    def read(*names: str, prefix: str = "model.") -> Tensor:
        with safe_open(
            file, "pt"
        ) as stored:  # opened anew, so that the file's pages do not pile up in memory
            return torch.cat([stored.get_tensor(f"{prefix}{name}.weight") for name in names]).float()

    parts = (
        ["input_layernorm"],
        ["post_attention_layernorm"],
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["self_attn.o_proj"],
        ["mlp.gate_proj", "mlp.up_proj"],
        ["mlp.down_proj"],
    )
    embedding = read("embed_tokens")
    layers = [
        Layer(*(read(*part, prefix=f"model.layers.{n}.") for part in parts)) for n in range(SIZES.layers)
    ]
    return Weights(embedding, layers, read("norm"), embedding)


def _random() -> Weights:
    rng, width = torch.Generator().manual_seed(0), SIZES.width

    def matrix(*shape: int) -> Tensor:
        return torch.empty(shape).uniform_(-0.03, 0.03, generator=rng)

    shapes = (SIZES.qkv_width, width), (width, width), (2 * SIZES.hidden, width), (width, SIZES.hidden)
    norm, embedding = torch.ones(width), matrix(SIZES.vocabulary, width)
    layers = [Layer(norm, norm, *(matrix(*shape) for shape in shapes)) for _ in range(SIZES.layers)]
    return Weights(embedding, layers, norm, embedding)


def _without_a_download(why: str) -> Download:
    def encode(text: str) -> list[int]:
        """Four bytes to a token, which makes about as many as the real tokenizer does."""
        data = text.encode()
        return [int.from_bytes(data[n : n + 4]) % SIZES.vocabulary for n in range(0, len(data), 4)]

    return Download(_random(), encode, lambda tokens: " ".join(f"<{token}>" for token in tokens), why)


def download() -> Download:
    """From the Hugging Face hub or its cache, in float32. If neither has them, the weights are random."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from tokenizers import Tokenizer

    try:
        words, file = (hf_hub_download(NAME, part) for part in ("tokenizer.json", "model.safetensors"))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        return _without_a_download(briefly(error))
    tokenizer = Tokenizer.from_file(words)

    def decode(tokens: Sequence[int]) -> str:
        """Up to the token with which the model ends its answer."""
        return str(tokenizer.decode(list(tokens), skip_special_tokens=False)).partition("<|im_end|>")[0]

    return Download(_trained(file), lambda text: tokenizer.encode(text).ids, decode, "")
