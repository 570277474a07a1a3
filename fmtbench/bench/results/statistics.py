"""A figure with its uncertainty."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t at 97.5%, by degrees of freedom. In between, the next smaller entry errs wide.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}
# Trials share one machine on one day, so a smaller gap is not to be relied on however steady.
LEAST_GAP = 1.05

# A gap between all the trials of two cases that needs no statistics, however few they are.
CLEAR_GAP = 1.3
# Cases tie only once the trials rule out a gap of this much.
TIE_GAP = 1.25


@dataclass(frozen=True)
class Estimate:
    """A median, and a 95% interval from the spread of the logarithms, since noise scales."""

    median: float
    low: float
    high: float
    count: int
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        median, count, margin = statistics.median(values), len(values), 1.0
        if count > 1:
            t = _T[max(degrees for degrees in _T if degrees < count)]
            margin = math.exp(t * statistics.stdev(map(math.log, values)) / math.sqrt(count))
        return cls(median, median / margin, median * margin, count, min(values), max(values))

    def over(self, other: "Estimate") -> "Estimate":
        """Their ratio. Its interval means nothing where `count` is 1."""
        ratio, count = self.median / other.median, min(self.count, other.count)
        margin = math.exp(math.hypot(*(math.log(e.high / e.median) for e in (self, other))))
        ends = (self.least / other.most, self.most / other.least)
        return Estimate(ratio, ratio / margin, ratio * margin, count, *ends)

    def differs_from(self, other: "Estimate") -> bool:
        ratio = self.over(other) if self.median > other.median else other.over(self)
        parted = ratio.count > 1 and ratio.low > 1 and ratio.median > LEAST_GAP
        return parted or ratio.least > CLEAR_GAP

    def ties_with(self, other: "Estimate", gap: float = TIE_GAP) -> bool:
        """Cases that neither differ nor tie have had too few trials to tell."""
        ratio = self.over(other)
        close = ratio.count > 1 and 1 / gap <= ratio.low and ratio.high <= gap
        return close and not self.differs_from(other)
