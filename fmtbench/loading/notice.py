"""Saying, once, that most of a sample's time goes into steps that are not fused."""

import warnings
from collections import defaultdict

from fmtbench.loading.job import Done

# Of work in all: less tells little, and is not worth a word.
_ENOUGH_SECONDS = 0.1


class Notice:
    def __init__(self) -> None:
        self._unfused = defaultdict[tuple[str, str], float](float)
        self._seconds, self._said = 0.0, False

    def add(self, done: Done) -> None:
        if self._said or not done.unfused:
            return
        self._seconds += done.decode_seconds
        for step, seconds in done.unfused.items():
            self._unfused[step] += seconds
        share = sum(self._unfused.values()) / self._seconds
        if self._seconds >= _ENOUGH_SECONDS and share > 0.5:
            self._said = True
            slowest = sorted(self._unfused, key=self._unfused.__getitem__, reverse=True)[:3]
            steps = "; ".join(
                f"{name} ({self._unfused[name, why] / self._seconds:.0%}), since {why}"
                for name, why in slowest
            )
            warnings.warn(
                f"{share:.0%} of each sample's time goes into steps that are not fused: {steps}. "
                "print(fmtbench.fuse(transform)) shows every step.",
                stacklevel=1,
            )
