"""Noticing Stop, even when a race catches the interrupt to keep what it has measured."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from labkit.core.interrupts import stop_requested


@contextmanager
def noticing_stop() -> Iterator[None]:
    """Inside, `stop_requested` is set by an interrupt, whoever catches the KeyboardInterrupt."""

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        stop_requested.set()
        raise KeyboardInterrupt

    # Only the main thread receives signals. An outer `noticing_stop` has all in hand already.
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop_requested.clear()
