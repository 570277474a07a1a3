"""Which picture an annotation is about, and what becomes of its coordinates."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any
from unicodedata import normalize

from PIL import Image

from fmtbench.conversion.folder.pictures import copied, view_of
from fmtbench.conversion.folder.settings import CopySettings, UntrueError
from fmtbench.conversion.folder.tree import Tree
from fmtbench.core.errors import blame_machine
from fmtbench.images.codec import FILE_TYPES
from fmtbench.images.headers import stored_size
from fmtbench.images.orientation import STORED, UPRIGHT, drawn_on, orientation_of
from fmtbench.sources.files.walk import named_as_file
from fmtbench.storage.files import read_whole

Pair = tuple[int, int]
# The decimals that a coordinate keeps.
DECIMALS = 3


@dataclass(frozen=True)
class Scale:
    """Pairs are the height and the width of a picture's pixels as they are stored."""

    key: str
    old: Pair
    new: Pair
    # Whether the annotation has the picture on its side. None where that is not known.
    turned: bool | None
    settings: CopySettings

    @property
    def is_one(self) -> bool:
        return self.old == self.new

    @property
    def is_even(self) -> bool:
        """Whether both sides shrink alike, but for rounding."""
        (a, b), (c, d) = self.old, self.new
        return abs(c / a - d / b) * min(a, b) <= 1

    @cached_property
    def _axes(self) -> tuple[Pair, Pair]:
        """The old and the new length along x, and then along y."""
        if self.settings.cuts and not self.is_one:
            raise UntrueError("its coordinates follow only --fit shorter and --fit stretch")
        turned = self.turned
        if turned is None and not self.is_even:
            doubt = f"{self.key} has an orientation, and no size tells how it was annotated"
            turned = drawn_on(None, (STORED, UPRIGHT), doubt) == UPRIGHT
        down, across = zip(self.old, self.new, strict=True)
        return (down, across) if turned else (across, down)

    def factor(self, axis: int) -> float:
        old, new = self._axes[axis]
        return new / old

    def along(self, axis: int, value: float) -> float:
        """Axis 0 is x."""
        old, new = self._axes[axis]
        return round(value * new / old, DECIMALS)

    def box(self, numbers: Sequence[float], whole: bool) -> list[float]:
        """A corner, and another or a size. Either way it keeps a size, and stays inside."""
        if not whole:
            exact = (round(v * self.factor(n % 2) * 10**DECIMALS, 6) for n, v in enumerate(numbers))
            return [math.floor(value) / 10**DECIMALS for value in exact]
        moved = [self.along(n % 2, value) for n, value in enumerate(numbers)]
        return [*map(math.floor, moved[:2]), *map(math.ceil, moved[2:])]

    def corners(self, numbers: Sequence[float], least: int = 0) -> list[int]:
        """Two corners to the nearest pixel, counted from `least`. The box keeps a size."""
        moved = [round(self.along(n % 2, value)) for n, value in enumerate(numbers)]
        moved = [max(new, min(least, int(old))) for new, old in zip(moved, numbers, strict=True)]
        for axis in (0, 1):
            if numbers[axis] < numbers[axis + 2] and moved[axis] >= moved[axis + 2]:
                last = min(moved[axis] + 1, self._axes[axis][1])
                moved[axis], moved[axis + 2] = last - 1, last
        return moved

    def area(self, value: float) -> float:
        return round(value * self.factor(0) * self.factor(1), 2 * DECIMALS)

    def is_inside(self, axis: int, value: float) -> bool:
        """Or nearly, as the landmarks of a face that is cut off are."""
        return -0.5 <= value / self._axes[axis][0] <= 1.5

    def size(self, stated: Sequence[Any]) -> Pair | None:
        """In place of a height and a width, if they are this picture's, either way up."""
        ways = {self.old[::-1]: self.new[::-1], self.old: self.new}
        return next((new for old, new in ways.items() if old == (*stated,)), None)


class Scales:
    def __init__(self, tree: Tree, settings: CopySettings) -> None:
        self._tree, self.settings = tree, settings
        self._sizes: dict[str, tuple[int, int, int] | None] = {}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for key in self._tree.pictures:
            found[stem_of(key)].append(key)
        return dict(found)

    def knows(self, name: str) -> bool:
        return stem_of(name) in self._by_stem

    def find(self, document: str, name: str, stated: Sequence[Any] = ()) -> Scale | None:
        """Of the picture that a document calls this, and may say has this height and width.

        It is None if the copy has no such picture, so that there is nothing to follow.
        """
        scales = [self._scale(key, stated) for key in self.meant(document, name)]
        scales = [scale for scale in scales if scale.size(stated)] or scales
        for other in (
            each for each in scales if (each.old, each.new) != (scales[0].old, scales[0].new)
        ):
            raise UntrueError(
                f"{name!r:.200} could be {scales[0].key} or {other.key}, which differ in size (say "
                "where its paths start with --root)"
            )
        return scales[0] if scales else None

    def stated(self, document: str, name: str, stated: Sequence[Any]) -> Scale | None:
        """As `find`, where a size that is given must be the picture's. Tools write 0 for none."""
        scale = self.find(document, name, stated)
        if scale and all(stated) and not (scale.is_one or scale.size(stated)):
            raise UntrueError(
                f"it says that {scale.key} is {stated[1]} pixels wide and {stated[0]} high, and "
                f"the file has {scale.old[1]} and {scale.old[0]}"
            )
        return scale

    def meant(self, document: str, name: str) -> list[str]:
        name = normalize("NFC", re.sub(r"\\+", "/", name.strip()))
        keys = self._by_stem.get(stem_of(name), [])
        if keys and os.path.isabs(name) and os.path.isfile(name):
            return [
                k for k in keys if os.path.realpath(self._tree.top / k) == os.path.realpath(name)
            ]
        if len(keys) < 2:
            return keys
        path, parts = PurePosixPath(document), PurePosixPath(name).parts
        starts = [*filter(None, [self.settings.root]), *map(str, path.parents)]
        # The nearer its start, the higher.
        exact = {os.path.normpath(os.path.join(s, name)): n for n, s in enumerate(starts[::-1], 1)}
        words = _words(document)

        def likelihood(key: str) -> tuple[int, ...]:
            own = PurePosixPath(normalize("NFC", key))
            return (
                exact.get(str(own)) or exact.get(str(own.with_suffix("")), 0),
                _shared(own.parts[-2::-1], parts[-2::-1]),
                own.name == parts[-1],
                _shared(own.parts, path.parts),
                len(words & _words(str(own.parent))),
                not self.settings.leaves(key),
            )

        ranks = {key: likelihood(key) for key in keys}
        best = max(ranks.values())
        return [key for key in keys if ranks[key] == best]

    def _scale(self, key: str, stated: Sequence[Any]) -> Scale:
        if key not in self._sizes:
            self._sizes[key] = self._stored_size(key)
        if (stored := self._sizes[key]) is None:
            return Scale(key, (1, 1), (1, 1), False, self.settings)
        old, given = stored[:2], self.settings.drawn_on
        view = view_of(key, stored, self.settings)
        turned: bool | None = stored[2] >= 5 and given != STORED
        if turned and given is None and old[0] != old[1]:
            turned = {old: False, old[::-1]: True}.get((*stated,))
        return Scale(key, old, view.canvas or view.size, turned, self.settings)

    def _stored_size(self, key: str) -> tuple[int, int, int] | None:
        """None for a picture that the copy has as it is."""
        path = os.path.join(self._tree.top, key)
        if self.settings.leaves(key):
            return None
        try:
            if self.settings.skip_errors:  # Only a trial tells whether it will be skipped.
                copied(key, read_whole(path), self.settings)
            with Image.open(path, formats=FILE_TYPES) as image:
                if image.format != "PNG":
                    return image.height, image.width, orientation_of(image)
            return stored_size(read_whole(path))
        except Exception as error:  # Its own turn to be copied reports it, with the cause.
            blame_machine(error, f"read {path}")
            return None


def stem_of(path: str) -> str:
    name = normalize("NFC", path.rpartition("/")[2])
    return os.path.splitext(name)[0] if named_as_file(name) else name


def _words(path: str) -> set[str]:
    return {*re.findall(r"[^\W_]+", path.lower())}


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))
