"""Telling accelerate which samples only pad the ranks' shares, so that metrics leave them out."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass


def accelerating() -> bool:
    """Whether the program has made an `Accelerator`."""
    accelerate = sys.modules.get("accelerate.state")
    return accelerate is not None and bool(accelerate.AcceleratorState._shared_state)


def usual_uneven(in_order: bool) -> str:
    """Evaluation must count each sample once. accelerate needs padding, and then leaves it out."""
    return "exact" if in_order and not accelerating() else "pad"


def padded_batch(real: int | None) -> AbstractContextManager[None]:
    """While the caller has a batch of which, over all ranks, only the first `real` count."""
    return nullcontext() if real is None or not accelerating() else _registered(real)


@contextmanager
def _registered(real: int) -> Iterator[None]:
    """`gather_for_metrics` asks the loader that is registered last, as accelerate's own are."""
    state = sys.modules["accelerate.state"].GradientState()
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
