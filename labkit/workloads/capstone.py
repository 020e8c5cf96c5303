"""A small text classifier with one planted problem at each layer, and its repair.

The model is five stages and a feed-forward layer. Each stage is a plain function, so a repair can be
swapped in alone. The feed-forward layer is a decoy: it is real arithmetic, with nothing to fix.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labkit.core.agreement import difference
from labkit.core.trees import tensors_in
from labkit.internals.dispatch import DispatchMode
from labkit.units import briefly

VOCABULARY, WIDTH, HEADS, PROTOTYPES, CLASSES = 1000, 64, 8, 24, 10

Stage = Callable[..., Tensor]


def embed(tokens: Tensor, table: Tensor) -> Tensor:  # (B, T), (V, D) -> (B, T, D)
    return F.one_hot(tokens, len(table)).to(table.dtype) @ table


def sinusoids(length: int, width: int) -> np.ndarray:
    angles = np.arange(length)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def position(x: Tensor) -> Tensor:  # (B, T, D) -> (B, T, D)
    y = x + torch.from_numpy(sinusoids(*x.shape[1:])).to(x.device)
    y = y - y.mean(-1, keepdim=True)
    y = y / torch.sqrt((y**2).mean(-1, keepdim=True) + 1e-5)
    return y.to(x.dtype)


def attend(qkv: Tensor, lengths: Tensor) -> Tensor:  # (B, T, 3, H, d), (B,) -> (B, T, H * d)
    heads = []
    for h in range(qkv.shape[3]):
        q, k, v = qkv[:, :, 0, h], qkv[:, :, 1, h], qkv[:, :, 2, h]
        padding = torch.arange(k.shape[1], device=k.device) >= lengths[:, None, None]
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        heads.append(scores.masked_fill(padding, -math.inf).softmax(-1) @ v)
    return torch.cat(heads, dim=-1)


def match(x: Tensor, prototypes: Tensor) -> Tensor:  # (B, T, D), (K, D) -> (B, T, K)
    return ((x[:, :, None, :] - prototypes) ** 2).mean(-1)


def pool(x: Tensor, lengths: Tensor) -> Tensor:  # (B, T, K), (B,) -> (B, K)
    return torch.stack([x[i, : int(lengths[i])].mean(0) for i in range(len(x))])


def embed_by_lookup(tokens: Tensor, table: Tensor) -> Tensor:
    return F.embedding(tokens, table)


@lru_cache(maxsize=4)
def _table(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.from_numpy(sinusoids(length, width)).to(device, dtype)


def position_in_one_dtype(x: Tensor) -> Tensor:
    return F.layer_norm(x + _table(*x.shape[1:], x.dtype, x.device), x.shape[-1:])


def attend_at_once(qkv: Tensor, lengths: Tensor) -> Tensor:
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # each (B, H, T, d)
    keep = torch.arange(qkv.shape[1], device=qkv.device) < lengths[:, None, None, None]
    # With heads this small, a CPU's fused attention is slower than two batched products.
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT + torch.where(keep, 0, -math.inf).to(q.dtype)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def match_by_product(x: Tensor, prototypes: Tensor) -> Tensor:
    """|x - p|^2 = |x|^2 - 2 x.p + |p|^2, which never builds the (B, T, K, D) differences."""
    cross = F.linear(x, prototypes * (-2 / x.shape[-1]), (prototypes * prototypes).mean(-1))
    return cross + (x * x).mean(-1, keepdim=True)


def pool_by_mask(x: Tensor, lengths: Tensor) -> Tensor:
    keep = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return torch.where(keep[..., None], x, 0).sum(1) / lengths[:, None]


PLANTED: dict[str, Stage] = {
    "embed": embed,
    "position": position,
    "attend": attend,
    "match": match,
    "pool": pool,
}
REPAIRED: dict[str, Stage] = {
    "embed": embed_by_lookup,
    "position": position_in_one_dtype,
    "attend": attend_at_once,
    "match": match_by_product,
    "pool": pool_by_mask,
}


class Classifier(nn.Module):
    """Sorts padded token sequences into classes. A keyword replaces the stage of that name.

    Every instance starts with the same weights, so any two can be compared.
    """

    def __init__(self, **stages: Stage) -> None:
        super().__init__()
        for name, stage in stages.items():
            if name not in PLANTED:
                raise ValueError(f"There is no stage {name!r}. The stages are {', '.join(PLANTED)}.")
            if not callable(stage):
                raise TypeError(f"Stage {name!r} must be a function, not {type(stage).__name__}.")
        self.stages = PLANTED | stages
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
            self.feed_forward = nn.Sequential(
                nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
            )
            self.prototypes = nn.Parameter(torch.randn(PROTOTYPES, WIDTH))
            self.head = nn.Linear(PROTOTYPES, CLASSES)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        stage = self.stages
        x = stage["position"](stage["embed"](tokens, self.table))
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, -1))
        x = x + stage["attend"](qkv, lengths)
        x = x + self.feed_forward(x)
        distances = stage["match"](x, self.prototypes)
        return self.head(stage["pool"](distances, lengths))


def repaired(names: Iterable[str] = tuple(REPAIRED)) -> Classifier:
    """The model with the named stages repaired: all of them by default."""
    return Classifier(**{name: REPAIRED[name] for name in names})


def batch(
    size: int = 64, length: int = 48, *, seed: int = 0, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor, Tensor]:
    """Random tokens (B, T), how many of each row are not padding (B,), and labels (B,)."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (size, length), generator=generator)
    lengths = torch.randint(max(1, length // 2), length + 1, (size,), generator=generator)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    return tokens.to(device), lengths.to(device), labels.to(device)


def stage_inputs(tokens: Tensor, lengths: Tensor) -> dict[str, list[Tensor]]:
    """Each stage's arguments in the starting model, cut off from the stages before it."""
    found = {}

    def catch(name: str, *args: Tensor) -> Tensor:
        found[name] = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
        return PLANTED[name](*args)

    Classifier(**{name: partial(catch, name) for name in PLANTED}).to(tokens.device)(tokens, lengths)
    return found


class Trace(DispatchMode):
    """Records each operator that runs, with the dtype and the number of elements of each result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[tuple[torch.dtype, int]]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, [(t.dtype, t.numel()) for t in tensors_in(result)]))
        return result

    def largest(self, dtype: torch.dtype) -> int:
        return max((size for _, results in self.calls for kind, size in results if kind == dtype), default=0)


def is_changed(name: str, stage: Stage) -> bool:
    """Whether the stage does other work than the planted one. Its name and its home do not matter."""
    args = stage_inputs(*batch(3, 5)[:2])[name]
    with Trace() as planted:
        expected = PLANTED[name](*args)
    try:
        with Trace() as given:
            result = stage(*args)
    except Exception:  # the planted stage raises nothing. Whoever runs this one reports its error
        return True
    return given.calls != planted.calls or not (isinstance(result, Tensor) and torch.equal(result, expected))


def changed_stages(model: Classifier) -> dict[str, Stage]:
    return {name: stage for name, stage in model.stages.items() if is_changed(name, stage)}


NO_GRADIENT = (
    "a weight gets no gradient. Look for `detach`, `.data`, `no_grad` or an argument that is not used"
)


class Repairs(NamedTuple):
    sound: dict[str, Stage]
    wrong: dict[str, str]  # what each of the others does wrong, in a sentence


def try_repairs(model: Classifier, step_with: Callable[[dict[str, Stage]], Callable[[], Any]]) -> Repairs:
    """Run each changed stage alone. `step_with(stages)()` must return the logits and a list of gradients."""
    names = ["the output", *(f"the gradient of `{name}`" for name, _ in model.named_parameters())]

    def results(stages: dict[str, Stage]) -> list[Tensor]:
        logits, gradients = step_with(stages)()
        return [logits, *gradients]

    repairs, expected = Repairs({}, {}), results({})
    for name, stage in changed_stages(model).items():
        try:
            pairs = zip(names, results({name: stage}), expected, strict=True)
            fault = next(
                filter(None, (difference(got, want, 2e-3, path=what) for what, got, want in pairs)), ""
            )
        except Exception as error:
            is_cut_off = "not have been used in the graph" in str(error)
            fault = NO_GRADIENT if is_cut_off else f"the step raises {briefly(error)}"
        if fault:
            repairs.wrong[name] = f"With it, {fault}."
        else:
            repairs.sound[name] = stage
    return repairs


def step(model: nn.Module, tokens: Tensor, lengths: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Forward and backward. Returns all that a repair must keep: the logits and every gradient."""
    logits = model(tokens, lengths)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(F.cross_entropy(logits, labels), parameters, materialize_grads=True)
    return {"logits": logits.detach(), **dict(zip(names, gradients, strict=True))}


def floor(size: int = 64, length: int = 48, *, device: torch.device | str = "cpu") -> Callable[[], Any]:
    """The work that no repair removes: the large matrix products, attention's too, with gradients."""
    model = Classifier().to(device)
    weights = [
        p for name, p in model.named_parameters() if p.dim() == 2 and name not in ("table", "head.weight")
    ]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    products = [(random(size * length, w.shape[1]), w.detach()) for w in weights]
    qkv = [random(size, HEADS, length, WIDTH // HEADS).requires_grad_() for _ in range(3)]

    def work() -> Any:
        for x, w in products:
            y = x @ w.T
            _ = y @ w, y.T @ x
        attended = qkv[0] @ qkv[1].mT @ qkv[2]
        return torch.autograd.grad(attended, qkv, attended.detach())

    return work
