"""How time is divided, on a fake clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.recording import sampling, steps
from labkit.recording.data import Marker, Sample
from labkit.recording.frames import Stack

TRAINING = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 40
        def __getitem__(self, i):
            spend(2)  # data
            return torch.ones(4)
    class Block(nn.Linear):
        def forward(self, x):
            spend(1)  # block
            return super().forward(x)
    spend(500)  # set-up
    model = nn.Sequential(Block(4, 4), Block(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(Rows(), 2)):
        y = model(x)
        spend(100 * (step == 0))
        y.register_hook(lambda grad: spend(3))  # hook
        y.sum().backward()
        spend(1)  # logging
        optimizer.step()
    spend(700)  # saving
"""


def line_of(result, mark):
    (line,) = [line for line in result.lines if line.location.text.endswith(mark)]
    return line


def test_phases_lines_and_modules_of_the_steady_state_alone(run, spend):
    result, _ = run(TRAINING, spend=spend)
    assert (result.steps, result.step_marker, result.step_seconds) == (20, "optimizer step", 10)
    assert result.shares == pytest.approx(
        {"data": 0.4, "forward": 0.2, "backward": 0.3, "optimizer": 0, "other": 0.1}
    )
    assert [line_of(result, mark).share for mark in ("# data", "# hook", "# block")] == pytest.approx(
        [0.4, 0.3, 0.2]
    )
    assert [line.seconds for line in result.lines] == sorted(
        (line.seconds for line in result.lines), reverse=True
    )
    (blocks,) = [module for module in result.modules if module.kind == "Block"]
    assert (blocks.name, blocks.count, blocks.share) == ("model.*", 2, pytest.approx(0.2))
    stages = {stage.name: stage for stage in result.stages}
    assert stages["set-up"].location.text.endswith("# set-up") and stages["afterwards"].seconds == 700
    assert stages["warm-up"].seconds > 100 and stages["steady state"].seconds == 180
    assert [span.seconds for span in result.timeline[2:]] == [10] * 18
    assert result.findings[0].location.text.endswith("# data") and result.findings[0].share == pytest.approx(
        0.4
    )
    assert len(str(result).splitlines()) < 45 and max(map(len, str(result).splitlines())) <= 110


def test_work_that_comes_in_one_step_of_ten_has_its_true_share(run, spend):
    result, _ = run(
        """
        model = nn.Linear(2, 2)
        for step in range(1002):
            model(torch.ones(2)).sum().backward()
            spend(1)
            if step % 10 == 5:
                spend(10)  # rare
        """,
        spend=spend,
    )
    assert result.step_marker == "backward pass" and len(result.timeline) <= 102
    assert line_of(result, "# rare").share == pytest.approx(0.5, abs=0.02)


def test_a_generator_that_feeds_the_loop_is_waiting_for_data(run, spend):
    result, _ = run(
        """
        def batches():
            for _ in range(12):
                spend(1)
                yield torch.ones(2)
        model = nn.Linear(2, 2).requires_grad_(False)
        with torch.no_grad():
            for x in batches():
                model(x)
        """,
        spend=spend,
    )
    assert result.shares["data"] == 1 and result.step_marker == "call of the model"


@given(st.lists(st.floats(1e-4, 1), min_size=1, max_size=400))
def test_thinning_the_samples_keeps_their_total(lengths):
    samples = sampling.Samples(most=32)
    for time, seconds in enumerate(lengths):
        samples.add(Sample(time, seconds, Stack()))
    assert len(samples.kept) < 32 and sum(s.seconds for s in samples.kept) == pytest.approx(sum(lengths))
    assert [s.time for s in samples.kept] == sorted(s.time for s in samples.kept)


@pytest.mark.parametrize(
    ("sources", "count"),
    [("ab" * 5, 5), ("aaab" * 3, 9), ("x" + "a" * 5, 5), ("aaabbbb", 7), ("a" * 20_000, 20_000)],
)
def test_one_source_counts_the_steps_and_few_beats_are_kept(sources, count):
    series = steps.Series(Marker.OPTIMIZER, sources[0])
    for time, source in enumerate(sources):
        series.hear(source, time)
    assert series.count == series.beats[-1].step == count and len(series.beats) <= steps.MOST_BEATS + 1
