"""The sampler ends whenever it is told to."""

import threading
import time

from labkit.recording.frames import Ownership
from labkit.recording.sampling import Sampler
from labkit.recording.stacks import Stacks


def test_a_stop_that_comes_during_the_callback_is_not_lost():
    inside, calls = threading.Event(), []

    def go_on():
        inside.set()
        while sampler._running and not calls:
            time.sleep(0.001)
        calls.append(1)
        return len(calls) < 3

    sampler = Sampler(Stacks(None, Ownership()), go_on)
    sampler.start()
    inside.wait()
    sampler.stop()
    assert calls == [1]
