"""Exercises of lesson 12."""

from __future__ import annotations

import traceback
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from labkit.course.scoring import Judge, exercise
from labkit.memory import footprint
from labkit.workloads import capstone

# Each limit has room for any sensible repair, and none for the problem that it is there to catch.
MOST_OPERATORS = 350
MOST_PRODUCT_FLOPS = 260_000  # for each token


# Folded under the mark of a stage that is still as it was.
CAUSES = {
    "embed": "Look at its FLOPs in `xray`. It runs a large matrix product, only to pick rows.",
    "position": "Look at the dtypes that `autograd_graph` says it saves. The model is float32.",
    "attend": "Look at its graph. The same small operators run once for each head.",
    "match": "Hold its peak in `footprint` against the size of its result. What does the subtraction build?",
    "pool": "Count its operators for 4 sequences and for 64. Python loops over the batch.",
}
WRONG_VALUES = {
    "embed": "Each token should get its own row of the table.",
    "position": "Add the table first, and then normalise each token's vector.",
    "attend": "Scale the scores, mask the keys that are padding, and put the heads back side by side.",
    "match": "It is a mean over the last axis, of squares.",
    "pool": "Padding must not count, in the sum or in the number that you divide by.",
}


def _largest_allocation(fn: Any, *args: Any) -> int:
    return max((event.nbytes for event in footprint(fn, *args).timeline), default=0)


def _random_batch(size: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, lengths, labels = capstone.batch(size, length, seed=int(torch.randint(2**31, ())))
    lengths[:2] = torch.tensor([1, length])
    return tokens, lengths, labels


def _gradients(stage: capstone.Stage, args: list[Tensor]) -> Any:
    result, trained = stage(*args), [arg for arg in args if arg.requires_grad]
    if not result.requires_grad:
        return tuple(map(torch.zeros_like, trained))
    upstream = torch.linspace(-1, 2, result.numel()).sin().view(result.shape)
    return torch.autograd.grad(result, trained, upstream, materialize_grads=True)


def _survey() -> dict[str, dict[str, float]]:
    """Each question's figure for each stage, forward and backward."""
    figures: dict[str, dict[str, float]] = {}
    for name, args in capstone.stage_inputs(*capstone.batch()[:2]).items():
        run = partial(_gradients, capstone.PLANTED[name], args)
        with capstone.Trace() as trace, FlopCounterMode(display=False) as counter:
            run()
        floats = [kind for _, results in trace.calls for kind, _ in results if kind.is_floating_point]
        found = {
            "highest peak of memory": footprint(run).peak_bytes,
            "most arithmetic": counter.get_total_flops(),
            "most operators": len(trace.calls),
            "most bytes for each number": max(kind.itemsize for kind in floats),
        }
        for question, figure in found.items():
            figures.setdefault(question, {})[name] = figure
    return figures


@exercise(
    "capstone-survey",
    hints=[
        "`footprint` shows the peak. `xray` counts operators in its band 2, and FLOPs in its band 5.",
        "A float32 number takes four bytes. `autograd_graph` names the dtype of a saved tensor if it is "
        "another one.",
    ],
    solution="""
        def survey():
            return {
                "highest peak of memory": "match",
                "most arithmetic": "embed",
                "most operators": "pool",
                "most bytes for each number": "position",
            }
    """,
    explanation="Each question points at a different stage, so no one instrument finds them all. "
    "`attend`, which tops none of the four, comes second for operators.",
)
def _capstone_survey(answer: Any, judge: Judge) -> None:
    answers = answer()
    if not judge.require("Gives a dict", isinstance(answers, dict), "Keep the four questions as its keys."):
        return
    if all(value is ... for value in answers.values()):
        raise NotImplementedError
    where = ["`footprint`", "band 5 of `xray`", "band 2 of `xray`", "the saved tensors of `autograd_graph`"]
    for (question, figures), instrument in zip(_survey().items(), where, strict=True):
        given = answers.get(question, ...)
        if given is ...:
            advice = "Not answered yet."
        elif not isinstance(given, str) or given not in figures:
            advice = f"Give the name of a stage, in quotes: one of {', '.join(figures)}."
        else:
            advice = f"Another stage is above `{given}`. Compare all five in {instrument}."
        judge.require(question.capitalize(), given == max(figures, key=figures.__getitem__), advice)


def _waste(model: nn.Module) -> str:
    """The first limit that a step of this model breaks, in words, or "" if it keeps them all."""
    batch = _random_batch(16, 48)
    with capstone.Trace() as whole:
        capstone.step(model, *batch)
    with capstone.Trace() as halved:
        capstone.step(model, *(part[:8] for part in batch))
    with FlopCounterMode(display=False) as counter:
        capstone.step(model, *batch)
    tokens = batch[0].numel()
    scores = tokens * capstone.HEADS * 48 * torch.float32.itemsize
    broken = {
        "It runs operators for each sequence, so their number grows with the batch.": len(whole.calls)
        > len(halved.calls),
        "A loop runs the same small operators again and again.": len(whole.calls) > MOST_OPERATORS,
        "A matrix product is doing a job that needs no arithmetic.": counter.get_total_flops()
        > MOST_PRODUCT_FLOPS * tokens,
        "A float64 operand widens every result that it touches.": whole.largest(torch.float64)
        >= tokens * capstone.WIDTH,
        "It writes a tensor far larger than its input and its result.": _largest_allocation(
            capstone.step, model, *batch
        )
        > 2 * scores,
    }
    return next((words for words, applies in broken.items() if applies), "")


def _judge_stage(name: str, stage: capstone.Stage, judge: Judge) -> bool:
    """Give the stage one mark, which no other stage can spoil. Returns whether the learner has changed it."""
    criterion, planted = f"`{name}`", capstone.PLANTED[name]
    try:
        if not capstone.is_changed(name, stage):
            return judge.require(criterion, False, "Not changed yet.", CAUSES[name])
        for size in (5, 17), (16, 48):
            args = capstone.stage_inputs(*_random_batch(*size)[:2])[name]
            judge.same(criterion, stage(*args), planted(*args), WRONG_VALUES[name], rtol=1e-3)
            if not judge.passed(criterion):
                return True
            advice = "That is in the gradients, and the result is right. Is something detached?"
            judge.same(criterion, _gradients(stage, args), _gradients(planted, args), advice, rtol=2e-3)
        waste = _waste(capstone.Classifier(**capstone.REPAIRED | {name: stage}))
        judge.require(criterion, not waste, "Its answer is right, but it still does needless work.", waste)
    except Exception as error:  # shown in the stage's mark, so that the other four still get theirs
        judge.require(criterion, False, f"{type(error).__name__}: {error!s:.300}", traceback.format_exc(-3))
    return True


def _judge_whole(model: nn.Module, judge: Judge) -> None:
    start, criterion = capstone.Classifier(), "The whole model"
    with torch.no_grad():
        for parameter in start.parameters():
            parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
    model.load_state_dict(start.state_dict())
    for batch in _random_batch(5, 17), _random_batch(16, 48):
        got, want = capstone.step(model, *batch), capstone.step(start, *batch)
        judge.same(criterion, got, want, "Does a stage keep something from an earlier call?", rtol=2e-3)
    waste = _waste(model)
    judge.require(criterion, not waste, waste)


@exercise(
    "capstone",
    hints=[
        "Start with the slowest stage, and work out the shape of every tensor that it builds. "
        "The hints that follow give the cures, one stage each.",
        "`embed`: multiplying by a one-hot row picks a row. `F.embedding` does that without the arithmetic.",
        "`position`: NumPy's table is float64, and the sum takes the wider type. Convert the table first. "
        "The three lines after it are `F.layer_norm`.",
        "`attend`: `@` and `softmax` work on any number of leading axes. Move the heads to axis 1, and do "
        "them all at once. `F.scaled_dot_product_attention` passes too: race the two.",
        "`match`: `(x - p)**2` is `x**2 - 2*x*p + p**2`. Only the middle term needs both tensors. Its mean "
        "is a matrix product, `x @ prototypes.T`, divided by `D`.",
        "`pool`: `torch.arange(T) < lengths[:, None]` is a mask. Sum under it, and divide by `lengths`.",
    ],
    solution="""
        import torch.nn.functional as F

        from labkit.workloads.capstone import Classifier, sinusoids


        def embed(tokens, table):
            return F.embedding(tokens, table)


        def position(x):
            table = torch.from_numpy(sinusoids(*x.shape[1:])).to(x.device, x.dtype)
            return F.layer_norm(x + table, x.shape[-1:])


        def attend(qkv, lengths):
            q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
            keep = torch.arange(qkv.shape[1], device=qkv.device) < lengths[:, None, None, None]
            scores = (q / q.shape[-1] ** 0.5) @ k.mT + torch.where(keep, 0, -torch.inf)
            return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


        def match(x, prototypes):
            cross = x @ prototypes.T / x.shape[-1]
            return (x * x).mean(-1, keepdim=True) - 2 * cross + (prototypes * prototypes).mean(-1)


        def pool(x, lengths):
            keep = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
            return torch.where(keep[..., None], x, 0).sum(1) / lengths[:, None]


        def my_model():
            return Classifier(embed=embed, position=position, attend=attend, match=match, pool=pool)
    """,
    explanation="No repair changes what is computed. Each removes work that the answer never depended on.",
)
def _capstone(answer: Any, judge: Judge) -> None:
    model = answer()
    if not isinstance(model, nn.Module):
        judge.require("Returns a model", False, "Return `Classifier(...)`.")
        return
    if type(model) is capstone.Classifier:
        changed = [_judge_stage(name, stage, judge) for name, stage in model.stages.items()]
        if not any(changed):
            raise NotImplementedError
    if all(mark.passed for mark in judge.marks):
        _judge_whole(model.cpu(), judge)
