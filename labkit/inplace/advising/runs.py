"""The conditions under which `advise` runs the call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from labkit.core.settings import preserved_state


@contextmanager
def eagerly(training: bool) -> Iterator[None]:
    """For one run. Dynamo would otherwise compile the tracer and the edits."""
    with (
        preserved_state(),
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
