"""`fmtbench.Pairs`: a partner for each sample, for Siamese training."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError


@dataclass(frozen=True)
class Pairs:
    """Give each sample a partner, of its own class in the share `positive` of each batch.

    The partner's fields come as `image2`, `label2` and `index2`, and `match` is 1 or 0. Under
    reuse or block shuffle, partners come from the samples being held, and cost no reading.

    Args:
        positive: The share of pairs whose two samples are of one class, from 0 to 1.
    """

    positive: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.positive <= 1:
            raise UsageError(f"positive is a share, from 0 to 1, and not {self.positive}.")


class Pool:
    """The positions from `start` on that partners may come from, sorted by label."""

    def __init__(self, labels: Array, start: int) -> None:
        self.span = (start, start + len(labels))
        self._order = np.argsort(labels, kind="stable")
        self._sorted = labels[self._order]
        self._places = np.argsort(self._order)

    def partners(self, positions: Array, positive: float, rng: np.random.Generator) -> Array:
        places, total = self._places[positions - self.span[0]], len(self._sorted)
        first = np.searchsorted(self._sorted, self._sorted[places], "left")
        alike = np.searchsorted(self._sorted, self._sorted[places], "right") - first
        # Rounded at random, so that the share holds over an epoch at any batch size.
        wanted = int(positive * len(positions) + rng.random())
        matched = alike == total
        matched[rng.permutation(np.flatnonzero(alike > 1))[:wanted]] = True
        if abs(matched.sum() - wanted) > 1 + len(positions) // 10:
            warnings.warn(
                "The samples at hand cannot give the share of positive pairs that was asked for. "
                "Raise the capacity of Reuse, or use shuffle='global' without it.",
                stacklevel=1,
            )
        same = first + (places - first + 1 + rng.integers(np.maximum(alike - 1, 1))) % alike
        other = (first + alike + rng.integers(np.maximum(total - alike, 1))) % total
        partners: Array = self.span[0] + self._order[np.where(matched, same, other)]
        return partners


def as_pairs(batch: Any) -> dict[str, Any]:
    """From a batch whose second half holds the partners of its first."""
    if not isinstance(batch, dict) or "label" not in batch:
        raise UsageError("Pairs need transform and collate to keep a dict that has 'label'.")
    half = len(batch["label"]) // 2
    paired = {name: values[:half] for name, values in batch.items()}
    for name, values in batch.items():
        stem = name.removesuffix("_size")
        partner = f"{stem}2{name.removeprefix(stem)}"
        if partner in batch:
            raise UsageError(f"This dataset has {partner!r} already, so it needs no pairs=.")
        paired[partner] = values[half:]
    return paired | {"match": (paired["label"] == paired["label2"]).long()}
