"""Collecting images and their boxes from any kind of annotation."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import offsets_of
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.samples.boxes import UNSTATED, Boxes
from fmtbench.sources.samples.labels import positions
from fmtbench.sources.samples.table import Table

_LARGEST = 1e9


class Collector:
    """A bad record fails the sample of its image alone, so that a conversion can skip that."""

    def __init__(
        self, name: str, root: Path, declared: list[str] | None, fixed: list[str] | None
    ) -> None:
        """`declared` are the annotation's own classes, if it lists them. `fixed` are the user's."""
        self._name, self._root, self._declared, self._fixed = name, root, declared, fixed
        self._numbers = {each: n for n, each in enumerate(dict.fromkeys(declared or ()))}
        self._allowed: dict[str, bool] = {}
        self._keys: list[str] = []
        self._sizes: list[tuple[int, int]] = []
        self._problems: dict[int, str] = {}
        self._rows, self._labels, self._corners = array("q"), array("q"), array("f")
        # For each box, by the name of its field.
        self.extras: dict[str, array[Any]] = {}
        # What annotations hold beside a box and its class, and how many hold each.
        self.not_carried: Counter[str] = Counter()

    def image(self, key: str, size: tuple[int, int] = UNSTATED) -> int:
        """Adds one, and returns its row."""
        self._keys.append(key)
        self._sizes.append(size)
        return len(self._keys) - 1

    def state_size(self, row: int, *size: Any) -> None:
        """Its height and width. Tools write 0 or nothing for a size that they do not know."""
        with suppress(TypeError, ValueError, OverflowError):
            height, width = (round(float(side)) for side in size)
            if min(height, width) > 0 and max(height, width) < _LARGEST:
                self._sizes[row] = (height, width)

    def fail(self, row: int, where: str, problem: str) -> None:
        self._problems.setdefault(row, f"{where}: {problem}.")

    def box(
        self, row: int, where: str, name: str, box: Any, sized: bool = False, **extras: float
    ) -> None:
        """`box` should be x1, y1, x2, y2, or if `sized` a corner, a width and a height."""
        corners = _corners(box, sized)
        if corners is None:
            self.fail(row, where, f"its box, {box!r:.80}, is not four numbers")
        elif not (corners[2] > corners[0] and corners[3] > corners[1]):
            self.fail(row, where, f"its box, {box}, has no size")
        elif not name:
            self.fail(row, where, "its box has no class")
        elif not self._is_allowed(name):
            self.fail(row, where, f"its class, {name!r}, is not among --classes")
        else:
            self._rows.append(row)
            self._labels.append(self._numbers.setdefault(name, len(self._numbers)))
            self._corners.extend(corners)
            for each, value in extras.items():
                self.extras[each].append(value)

    def _is_allowed(self, name: str) -> bool:
        if self._fixed and name not in self._allowed:
            self._allowed[name] = positions([name], self._fixed)[0] >= 0
        return self._allowed.get(name, True)

    def images(self) -> Table:
        """Without their boxes."""
        if not self._keys:
            raise SourceError(f"{self._name} names no images. Check its paths.")
        keys = Strings.of(self._keys)
        table = Table(self._name, self._root, keys, {"image": "image"}, {"image": keys}, {})
        if self._problems:
            table.problems = Strings.of(self._problems.get(row, "") for row in range(len(keys)))
        if self.not_carried:
            names = (f"{name} ({count:,})" for name, count in self.not_carried.most_common(20))
            table.notes.append(f"Not carried over from {self._name}: {', '.join(names)}.")
        return table

    def table(self) -> Table:
        table, own, rows = self.images(), [*self._numbers], np.array(self._rows, np.int64)
        table.classes = own if self._declared else sorted(own)
        table.kinds |= {"boxes": "boxes", "labels": "labels"}
        order, numbers = np.argsort(rows, kind="stable"), positions(own, table.classes)
        table.boxes = Boxes(
            offsets_of(np.bincount(rows, minlength=len(table))),
            np.array(self._corners, np.float32).reshape(-1, 4)[order],
            numbers.astype(np.int64)[np.array(self._labels, np.int64)[order]],
            np.array(self._sizes, np.int64),
            extras={name: np.array(values)[order] for name, values in self.extras.items()},
        )
        return table


def _corners(box: Any, sized: bool) -> Sequence[float] | None:
    try:
        # Some tools write numbers as text.
        x1, y1, x2, y2 = map(float, box if isinstance(box, list) else ())
        corners = (x1, y1, x1 + x2, y1 + y2) if sized else (x1, y1, x2, y2)
        return corners if math.fsum(map(abs, corners)) < _LARGEST else None
    except (TypeError, ValueError, OverflowError):
        return None
