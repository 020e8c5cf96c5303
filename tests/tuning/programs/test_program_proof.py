"""Two programs train alike, or the difference is named. `compare` and `tune` share this check."""

import pytest

from labkit import tune
from labkit.tuning.programs.instrument import Options, compare_programs

PROGRAM = """
import os, torch
import torch.nn.functional as F
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.999))
inputs, targets = torch.randn(30, 16, 8), torch.randn(30, 16, 1)
for step in range(30):
    loss = F.mse_loss(model(inputs[step]), targets[step])
    model.zero_grad()
    loss.backward()
    optimizer.step()
"""
BY_HAND = PROGRAM.replace("optimizer.step()", "for w in model.parameters(): w.data -= 0.1 * w.grad")
OPTIONS = Options(1e6, steps=12, progress=False)


@pytest.mark.parametrize(
    ("program", "old", "new", "reason"),
    [
        (PROGRAM, "lr=1e-2", "lr=1e-2, fused=True", ""),
        (
            PROGRAM,
            "F.mse_loss(model(inputs[step]), targets[step])",
            "(model(inputs[step]) - targets[step]).square().mean()",
            "",
        ),
        (PROGRAM, "lr=1e-2", "lr=1.05e-2", "is off by"),
        (PROGRAM, "(0.9, 0.999)", "(0.5, 0.999)", "is off by"),
        (PROGRAM, "optimizer.step()", "optimizer.step(); model[0].bias.data += 0.01", "`Sequential."),
        (PROGRAM, "model.zero_grad()", "pass", "the gradient of `Sequential"),
        (PROGRAM, "loss.backward()", "(2 * loss).backward()", "the loss of step 1"),
        (PROGRAM, "BatchNorm1d(16)", "BatchNorm1d(16, momentum=0.5)", "the buffer `Sequential.1.running"),
        (PROGRAM, "inputs[step]", "inputs[min(step, 8)]", "other data from step 10 on"),
        (PROGRAM, "targets[step]", "targets[min(step, 8)]", "the loss of step 1"),
        (
            PROGRAM,
            "optimizer.step()",
            "optimizer.step()\n    if step == 9: optimizer.param_groups[0]['lr'] /= 2",
            "learning rate",
        ),
        (BY_HAND, "w.data -= 0.1 * w.grad", "w.data.add_(w.grad, alpha=-0.1)", ""),
        (BY_HAND, "0.1 * w.grad", "0.11 * w.grad", "is off by"),
    ],
    ids=lambda value: "" if value in (PROGRAM, BY_HAND) else value[:24],
)
def test_a_hand_made_edit_trains_alike_or_the_difference_is_named(script, program, old, new, reason):
    result = compare_programs(script(program, "old.py"), script(program.replace(old, new), "new.py"), OPTIONS)
    assert result.alike is (not reason) and reason in result.reason
    assert result.steps_with_the_same_data == (0 if reason else 12)
    assert ("They do not train alike" if reason else "They train alike") in str(result)


def test_an_input_that_another_model_computed_is_not_taken_for_data(script):
    gan = """
        import torch
        maker, judge = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        making, judging = (torch.optim.Adam(model.parameters(), lr=0.01) for model in (maker, judge))
        for _ in range(30):
            fake = maker(torch.randn(8, 4))
            judging.zero_grad(); judge(fake.detach()).square().mean().backward(); judging.step()
            making.zero_grad(); (judge(fake) - 1).square().mean().backward(); making.step()
    """
    fused = gan.replace("lr=0.01", "lr=0.01, fused=True")
    assert compare_programs(script(gan, "old.py"), script(fused, "new.py"), OPTIONS).alike


UNSEEDED = PROGRAM.replace("model =", "torch.manual_seed(int.from_bytes(os.urandom(4)))\nmodel =")


def test_programs_that_do_not_repeat_are_raced_and_not_called_alike(script):
    result = compare_programs(script(UNSEEDED, "old.py"), script(UNSEEDED, "new.py"), OPTIONS)
    assert result.alike is None and "old.py does not repeat" in result.likeness and result.race.pairs >= 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (UNSEEDED, "train.py does not repeat"),
        (
            PROGRAM.replace(
                "inputs[step]", "inputs[step] + (step > 8) * (1 + os.urandom(1)[0] + os.times()[4] % 1)"
            ),
            "other data from step 10",
        ),
        ("import torch\nfor _ in range(9): torch.ones(3).sum()", "train.py never trains"),
        (PROGRAM.replace("range(30)", "range(2)"), "ends after 2 steps"),
        (PROGRAM.replace("for step", "open('train.py', 'a').write('#')\nfor step"), "train.py changed while"),
    ],
    ids=["unseeded", "unseeded later", "no model", "short", "changed"],
)
def test_a_program_that_cannot_be_tuned_gets_a_sentence_and_no_diff(script, text, said):
    result = tune(script(text).target, budget_s=1e6, steps=12, progress=False)
    assert said in result.obstacle and result.diff == "" and result.speedup.estimate == 1


def test_workers_that_change_the_random_numbers_are_said_to_and_not_chosen(surveyed):
    program = surveyed("""
        import time, torch
        class Noisy(torch.utils.data.Dataset):
            def __len__(self): return 99
            def __getitem__(self, i): return time.sleep(0.005) or torch.randn(4)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.utils.data.DataLoader(Noisy(), 2):
            model(x).sum().backward()
            optimizer.step()
    """)
    program.search._attempt((program.candidates["2 workers"],))
    (trial,) = program.search.trials
    assert trial.status == "other random numbers" and "changes the random numbers" in trial.outcome
    assert not program.search.kept
