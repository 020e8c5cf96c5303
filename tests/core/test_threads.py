"""What another thread writes while an instrument works is never put back."""

import collections
import threading
from contextlib import contextmanager

import pytest
import torch

from labkit import advise
from labkit.core.threads import SharedWithAThread
from labkit.core.values import clone_tree, identical
from tests.contract.training import REPEATING


class Agent:
    def __init__(self):
        self.model, self.steps = torch.nn.Linear(2, 2), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.replay, self.scores, self.frames, self.ring = collections.deque(), {}, 0, torch.zeros(1)

    def step(self):
        self.optimizer.zero_grad()
        loss = (self.model(torch.ones(2)) + 1).sum()
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.item()

    def collect(self):
        self.frames += 1
        self.replay.append(self.frames)
        self.scores[self.frames] = 0
        self.ring[0] += 1

    def play(self):
        return self.model(torch.ones(2)), self.steps

    def log_and_step(self):
        self.replay.append(self.step())


@contextmanager
def meanwhile(work):
    """Yields a list of one entry for each time that `work` has run."""
    stop, started, done = threading.Event(), threading.Event(), []

    def loop():
        while not stop.wait(0.001):
            done.append(work())
            started.set()

    (thread := threading.Thread(target=loop)).start()
    started.wait()
    try:
        yield done
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("look", REPEATING.values(), ids=REPEATING)
def test_the_threads_writes_stay_and_the_calls_do_not(look):
    agent = Agent()
    weights = clone_tree(agent.model.state_dict())
    with meanwhile(agent.collect) as done:
        notes = look(agent.step).notes
    assert len(agent.replay) == len(agent.scores) == agent.frames == agent.ring.item() == len(done)
    assert agent.steps == 0 and identical(agent.model.state_dict(), weights)
    assert "another thread" in " ".join(notes)


def test_a_thread_that_only_reads_changes_nothing():
    agent = Agent()
    with meanwhile(agent.play):
        assert "another thread" not in " ".join(REPEATING["compare"](agent.step).notes)
    assert agent.steps == 0


@pytest.mark.parametrize(("theirs", "ours"), [("collect", "log_and_step"), ("step", "play")])
def test_a_call_whose_changes_cannot_be_told_apart_is_refused(theirs, ours):
    agent = Agent()
    with meanwhile(getattr(agent, theirs)) as done, pytest.raises(SharedWithAThread, match="Stop the thread"):
        REPEATING["xray"](getattr(agent, ours))
    assert len(done) == (len(agent.replay) if theirs == "collect" else agent.steps)


def shifted(x):
    return x.exp() + 1


def test_another_thread_never_runs_an_edit():
    with meanwhile(lambda: shifted(torch.ones(2))):
        advice = advise(shifted, torch.ones(2))
    assert not advice.edits and "thread" in advice.refusals[0].reason
