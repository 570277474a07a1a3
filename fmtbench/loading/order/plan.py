"""An epoch, laid out: what is fetched in which order, and what goes into each batch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.loading.order.fetch import FetchOrder
from fmtbench.loading.order.pairs import Pool
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.reuse.schedule import Schedule, Step


@dataclass(frozen=True)
class Pairing:
    labels: Array
    positive: float


@dataclass(frozen=True)
class Plan:
    seeds: Seeds
    fetch: FetchOrder
    # Of each batch.
    sizes: Array
    # Of what all ranks have in common, for telling whether saved state belongs here.
    digest: int
    # None where batches are simply slices of the fetch order.
    schedule: Schedule | None = None
    pairing: Pairing | None = None
    # For each batch in which some rank has padding: how many samples of all ranks are not.
    padded: dict[int, int] = field(default_factory=dict)

    def steps(self, first: int) -> Iterator[Step]:
        """The batches from number `first` on. With pairs, the partners follow the samples."""
        steps = islice(self._steps(), first, None)
        return steps if self.pairing is None else self._paired(self.pairing, steps, first)

    def uses(self, first: int) -> Array:
        """For each position, how many of the batches from number `first` on take it, at most.

        Any sample may be drawn as a partner, so with pairs it is 0 or -1, for any number.
        """
        times = self.schedule.times if self.schedule else 1
        uses = np.full(
            len(self.fetch.indices), 0 if first else times, np.min_scalar_type(-2 * times)
        )
        for step in self.steps(first) if first else ():
            uses[step.positions] = 1 if self.pairing else uses[step.positions] + 1
        return -np.sign(uses) if self.pairing else uses

    def _steps(self) -> Iterator[Step]:
        if self.schedule is not None:
            return self.schedule.steps(self.sizes, self.seeds.rng(Use.SCHEDULE))
        edges, count = offsets_of(self.sizes).tolist(), len(self.fetch.indices)
        return (Step(np.arange(start, stop), 0, count) for start, stop in pairwise(edges))

    def _paired(self, pairing: Pairing, steps: Iterator[Step], first: int) -> Iterator[Step]:
        pool = None
        for number, step in enumerate(steps, first):
            if pool is None or pool.span != (step.oldest, step.end):
                pool = Pool(pairing.labels[self.fetch.indices[step.oldest : step.end]], step.oldest)
            rng = self.seeds.rng(Use.PAIRS, number)
            partners = pool.partners(step.positions, pairing.positive, rng)
            yield step._replace(positions=np.concatenate([step.positions, partners]))
