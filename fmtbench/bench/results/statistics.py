"""A figure with its uncertainty."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t at 97.5%, by degrees of freedom. In between, the next smaller entry errs wide.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}
# Trials share one machine on one day, so a smaller gap is not to be relied on however steady.
LEAST_GAP = 1.05


@dataclass(frozen=True)
class Estimate:
    """A median, and a 95% interval from the spread of the logarithms, since noise scales."""

    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        median = statistics.median(values)
        if len(values) < 2:
            return cls(median, median, median, 1)
        t = _T[max(degrees for degrees in _T if degrees < len(values))]
        margin = math.exp(t * statistics.stdev(map(math.log, values)) / math.sqrt(len(values)))
        return cls(median, median / margin, median * margin, len(values))

    def ties_with(self, other: "Estimate") -> bool:
        """Whether the interval of their ratio includes 1."""
        margin = math.hypot(*(math.log(each.high / each.median) for each in (self, other)))
        return abs(math.log(self.median / other.median)) <= max(margin, math.log(LEAST_GAP))
