"""Telling accelerate which samples only pad the ranks' shares, so that metrics leave them out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@contextmanager
def padded_batch(real: int | None) -> Iterator[None]:
    """While the caller has a batch of which, over all ranks, only the first `real` samples count.

    `gather_for_metrics` asks the loader that is registered last, as accelerate's own are.
    """
    accelerate = sys.modules.get("accelerate.state")
    if real is None or accelerate is None or not accelerate.AcceleratorState._shared_state:
        yield
        return
    state = accelerate.GradientState()
    loader = _LastBatch(real)
    state._add_dataloader(loader)
    try:
        yield
    finally:
        state._remove_dataloader(loader)


@dataclass(eq=False)
class _LastBatch:
    remainder: int
    end_of_dataloader: bool = True
