"""Whether a dataset gives the same item each time that it is asked for one."""

import io
import pickle
import random
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core import forks, processes
from fmtbench.core.errors import UsageError
from fmtbench.core.randomness import seeded_globals
from fmtbench.dataset.wrapped import WrappedDataset
from fmtbench.loading.workers.pool import Workers

# How many items are read twice. A dataset that is seen to draw may only seldom act on it.
_TRIES, _TRIES_IF_DRAWING = 16, 256


def require_repeatable(dataset: Any, holder: str) -> None:
    if (index := _random_item(dataset)) is not None:
        raise UsageError(
            f"Item {index} of this {type(dataset).__name__} differs each time that it is read, and "
            f"{holder} would repeat one draw of it. Move its random steps to the Loader's "
            f"transform or batch_transform, or to collate_fn, or leave {holder} out."
        )


def _random_item(dataset: Any) -> int | None:
    """In a fork where that works, since reading may open files that workers must not inherit."""
    if processes.can_fork() and WrappedDataset(dataset).forkable:
        with suppress(Exception), closing(Workers(_Trial(dataset), 1, "fork")) as worker:
            found: int | None = worker.submit("random_item").result()
            return found
    return _Trial(dataset).random_item()


@dataclass
class _Trial:
    dataset: Any

    def random_item(self) -> int | None:
        dataset, rng = self.dataset, np.random.default_rng(0)
        with seeded_globals(rng), forks.openmp_guard():
            before = _generators()
            for tries in range(_TRIES_IF_DRAWING if len(dataset) else 0):
                if tries == _TRIES and _generators() == before:
                    break
                index = int(rng.integers(len(dataset)))
                if _content(dataset[index]) != _content(dataset[index]):
                    return index
        return None


def _generators() -> bytes:
    return _content((random.getstate(), np.random.get_state(), torch.get_rng_state()))


def _content(item: Any) -> bytes:
    stream = io.BytesIO()
    pickler = _ValuePickler(stream, 3)  # Later protocols write only when a frame is full.
    pickler.fast = True  # Or equal values would differ by which of them are one object.
    # What came before a part that cannot be compared still counts.
    with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError):
        pickler.dump(item)
    return stream.getvalue()


class _ValuePickler(pickle.Pickler):
    """A tensor's own pickle has its address and all of its storage."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Image.Image):
            return tuple, ([value.size, value.tobytes()],)
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().as_subclass(torch.Tensor)
            data = dense.flatten().contiguous().view(torch.uint8).numpy().tobytes()
            return tuple, ([tuple(value.shape), data],)
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return str, (value.__qualname__,)
        return NotImplemented
