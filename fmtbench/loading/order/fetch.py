"""The fetch order: which samples a rank reads in an epoch, and in what requests."""

from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np

from fmtbench.core.columns import Array, offsets_of, runs
from fmtbench.dataset.base import Mix
from fmtbench.formats.base import STREAMS


@dataclass(frozen=True)
class FetchOrder:
    indices: Array
    # The positions at which a new request begins.
    cuts: Array
    # For a reader that streams: the lane of each request. One worker serves a lane, in order.
    lanes: Array | None = None

    def head(self, count: int) -> "FetchOrder":
        return FetchOrder(self.indices[:count], self.cuts[self.cuts < count], self.lanes)

    def then(self, more: "FetchOrder") -> "FetchOrder":
        lanes = [each.lanes for each in (self, more) if each.lanes is not None]
        return FetchOrder(
            np.concatenate([self.indices, more.indices]),
            np.concatenate([self.cuts, len(self.indices) + more.cuts]),
            np.concatenate(lanes) if lanes else None,
        )

    def lane_at(self, position: int, otherwise: int | None = None) -> int | None:
        if self.lanes is None:
            return otherwise
        return int(self.lanes[np.searchsorted(self.cuts, position, "right") - 1])


def blocks_of(mix: Mix, block: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The starts and lengths of runs that give each member its quota, as evenly as can be."""
    starts, lengths = [], []
    for (first, end), quota in zip(pairwise(mix.edges.tolist()), mix.quotas.tolist(), strict=True):
        while quota > 0:
            chosen = rng.permutation(np.arange(first, end, block))
            sizes = np.minimum(block, end - chosen)
            sizes = np.clip(quota - offsets_of(sizes)[:-1], 0, sizes)
            starts.append(chosen)
            lengths.append(sizes)
            quota -= int(sizes.sum())
    return np.concatenate(starts), np.concatenate(lengths)


def shuffled_runs(starts: Array, lengths: Array, rng: np.random.Generator) -> Array:
    """The indices of these runs, with each run kept whole and the runs in a random order."""
    chosen = rng.permutation(len(starts))
    starts, lengths = starts[chosen], lengths[chosen]
    shifts: Array = np.repeat(starts - offsets_of(lengths)[:-1], lengths)
    return np.arange(len(shifts)) + shifts


def in_requests(
    indices: Array, request: int, block: int = 1, files: Array | None = None
) -> FetchOrder:
    """Requests of about `request` samples that do not split a block. `files` start new blocks."""
    if block == 1:
        return FetchOrder(indices, np.arange(0, len(indices), request))
    origins = 0 if files is None else files[np.searchsorted(files, indices, "right") - 1]
    blocks = indices - (indices - origins) % block
    starts = np.array([first for first, _ in runs(blocks, step=0)], np.int64)
    return FetchOrder(indices, starts[:: -(-request // block)])


def in_lanes(indices: Array, streams: Array, request: int, interleave: bool) -> FetchOrder:
    """Requests that each stay in one stream, taken from several streams in turn if asked."""
    lanes: list[list[tuple[int, Array]]] = [[] for _ in range(STREAMS if interleave else 1)]
    stream_of = np.searchsorted(streams, indices, "right")
    for number, (first, last) in enumerate(runs(stream_of, step=0)):
        lane = number % STREAMS
        pieces = np.split(indices[first:last], range(request, last - first, request))
        lanes[lane if interleave else 0] += [(lane, piece) for piece in pieces]
    requests = [each for turn in zip_longest(*lanes) for each in turn if each]
    if not requests:
        return in_requests(indices, request)
    return FetchOrder(
        np.concatenate([piece for _, piece in requests]),
        offsets_of([len(piece) for _, piece in requests])[:-1],
        np.array([lane for lane, _ in requests]),
    )


def without(indices: Array, used: Array) -> Array:
    """`indices`, less one occurrence, the earliest, for each in `used`."""
    places = np.argsort(indices, kind="stable")
    ordered = indices[places]
    occurrence = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    uses = np.bincount(used, minlength=indices.max(initial=0) + 1)
    left: Array = indices[np.sort(places[occurrence >= uses[ordered]])]
    return left
