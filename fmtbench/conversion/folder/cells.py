"""Which columns of a table hold coordinates or sizes, and their cells in a copy."""

import re
from collections.abc import Iterator, Sequence

from fmtbench.conversion.folder.scales import Scale, Scales
from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.roles import box_headings, names_boxes, names_places, suggests

_SAMPLED_ROWS = 50
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?", re.I)
_AXIS = re.compile(
    r"(?<![a-z])(?:b?box|c|min|max)?([xyz])(?:min|max|tl|br|c|cent(?:er|re))?(?![a-z])"
)
_SIDE = re.compile(r"(b?box|ima?ge?|orig(?:inal)?)?[\W_]?(?:(w|width)|h|height)")
# pandas ends the columns of a merge in _x and _y too, so a point must be named as one.
_POINTS = re.compile(
    r"(?<![a-z])((key)?points?|pt?|kpt?|landmarks?|lm|joints?|parts?|corners?|cent(er|re)|b?box|roi"
    r"|(left|right)?(eye|eyebrow|ear|mouth|shoulder|elbow|wrist|hip|knee|ankle)|nose|[xy](min|max))"
    r"(?![a-z])"
)
_BARE_AXIS = re.compile(r"c?[xy][\W_]?(min|max|tl|br|c|\d*)|(min|max)[\W_]?[xy]")
_PAIRS = re.compile(r"(.*[\W_])?(polygons?|points|landmarks)")


def is_measured(name: str) -> bool:
    return bool(names_places(name) or _AXIS.search(name) or _SIDE.fullmatch(name))


class Table:
    """Sorts its columns by what they hold, each by its place."""

    def __init__(
        self, key: str, names: list[str], rows: list[list[str]], scales: Scales, delimiter: str
    ) -> None:
        self.key, self.names, self.scales = key, names, scales
        self.rows = [row + [""] * (len(names) - len(row)) for row in rows]
        self.decimal_comma = delimiter != ","
        pixels = [p for p, name in enumerate(names) if is_measured(name) and self._in_pixels(p)]
        box = box_headings(names)
        self.box, self.sized = box if box and {*box[0]} & {*pixels} else ([], False)
        self.lists = [p for p in pixels if names_boxes(names[p]) or _PAIRS.fullmatch(names[p])]
        rest = [place for place in pixels if place not in (*self.lists, *self.box)]
        # The axis of each width and height, and of each coordinate of a point.
        self.sides = {p: int(not side[2]) for p in rest if (side := _SIDE.fullmatch(names[p]))}
        self.points = self._points([place for place in rest if place not in self.sides])
        self.placed = bool(self.box or self.lists or self.points)
        self.areas = [p for p, name in enumerate(names) if re.fullmatch(r"(b?box.?)?area", name)]
        self.files = self._files(pixels) if self.placed or len(self.sides) > 1 else None
        if self.placed and self.files is None:
            raise UntrueError("it has coordinates, and no column names the images of the source")
        # Those that could be the image's own height and width.
        ours = sorted(self.sides, key=lambda p: ("box" in names[p], names[p][:2] != "im"))
        self.stated = [p for axis in (1, 0) for p in [s for s in ours if self.sides[s] == axis][:1]]

    def changes(self, row: list[str]) -> dict[int, str]:
        """The new text of the cells that change."""
        size = [self._number(row[place]) for place in self.stated]
        scale = None if self.files is None else self.scales.find(self.key, row[self.files], size)
        if scale is None or scale.is_one:
            return {}
        new: dict[int, float] = dict(zip(self.stated, scale.size(size) or (), strict=False))
        for place in (*self.sides, *self.points, *self.areas) if self.placed else ():
            # Tools write -1 for a point that is not seen.
            if place not in new and (value := self._number(row[place])) and value != -1:
                new[place] = self._moved(row, place, value, scale)
        new |= self._box(row, scale)
        spelled = {place: _spelled(value, row[place]) for place, value in new.items()}
        return spelled | {p: self._list(p, row[p], scale) for p in self.lists if row[p]}

    def _moved(self, row: list[str], place: int, value: float, scale: Scale) -> float:
        name = self.names[place]
        if place in self.areas:
            return scale.area(value)
        if place in self.points:
            if not scale.is_inside(self.points[place], value):
                raise UntrueError(f"its {name} of {value:g} does not lie in {scale.key}")
            return scale.along(self.points[place], value)
        axis = self.sides[place]
        ends = [self._number(row[each]) or 0 for each in self.box[axis::2]]
        of_box = abs(ends[1] - ends[0] - value) <= 1 if ends else bool(self.points)
        if not (of_box or "box" in name):
            raise UntrueError(f"its {name} of {value:g} is not that of {scale.key}, or of a box")
        return max(scale.along(axis, value), _is_whole(row[place]))

    def _in_pixels(self, place: int) -> bool:
        most = 0 if self.scales.settings.cuts else MOST_SHARE
        return any(
            abs(n) > most for cell in self._column(place) for n in self._numbers(cell, place)
        )

    def _column(self, place: int) -> Iterator[str]:
        return (row[place] for row in self.rows)

    def _number(self, cell: str) -> float | None:
        cell = cell.replace(",", ".") if self.decimal_comma else cell
        return float(cell) if NUMBER.fullmatch(cell) else None

    def _numbers(self, cell: str, place: int) -> list[float]:
        if (number := self._number(cell)) is not None:
            return [number]
        is_list = names_places(self.names[place]) and not named_as_file(cell)
        return [*map(float, NUMBER.findall(cell))] if is_list else []

    def _points(self, places: list[int]) -> dict[int, int]:
        """One bare pair may as well be a target to predict."""
        axes = {p: "xyz".index(m[1]) if (m := _AXIS.search(self.names[p])) else 2 for p in places}
        more = len(places) > 2 or self.box or self.sides
        for place in places:
            name, cells = self.names[place], self._column(place)
            several = any(self._number(c) is None and self._numbers(c, place) for c in cells)
            sure = _POINTS.search(name) or (more and _BARE_AXIS.fullmatch(name))
            if several or not sure or {*axes.values()} != {0, 1}:
                raise UntrueError(
                    f"its column {name!r:.60} could be coordinates (for points, head each pair as "
                    "in point_x and point_y)"
                )
        return axes

    def _files(self, measured: Sequence[int]) -> int | None:
        """The column that names the pictures: by its files, or else by ids that are their names."""
        some, found = self.rows[:: len(self.rows) // _SAMPLED_ROWS + 1], {}
        for place in (place for place in range(len(self.names)) if place not in measured):
            cells = [row[place] for row in some if row[place]]
            named = 2 * sum(map(named_as_file, cells)) > len(cells)
            if named or 2 * sum(self.scales.knows(cell) for cell in cells) > len(cells):
                name = self.names[place]
                headed = name not in ("id", "") and suggests(name, "path", heading=True)
                found[place] = named, headed, not suggests(name, "mask", heading=True)
        best = [place for place in found if found[place] == max(found.values())]
        if len(best) > 1 and not found[best[0]][0]:
            one, other = (self.names[place] for place in best[:2])
            raise UntrueError(f"its column {one!r:.60} or {other!r:.60} could name the images")
        for row in some if len(best) > 1 else ():
            each = [self.scales.find(self.key, row[place]) for place in best]
            if len({scale.old for scale in each if scale}) > 1:
                raise UntrueError("its rows name images of different sizes, and one set of places")
        return best[0] if best else None

    def _box(self, row: list[str], scale: Scale) -> dict[int, float]:
        places, sized = self.box, self.sized
        numbers = [n for place in places if (n := self._number(row[place])) is not None]
        if 0 < len(numbers) < len(places):
            raise UntrueError(f"a box of {scale.key} lacks a number")
        if not numbers or max(numbers) <= 0:  # Such as -1, for no box.
            return {}
        if not any(_is_whole(row[place]) for place in places):
            return dict(zip(places, scale.box(numbers, False), strict=True))
        x, y, right, bottom = numbers
        x, y, right, bottom = scale.corners([x, y, right + x * sized, bottom + y * sized])
        return dict(zip(places, (x, y, right - x * sized, bottom - y * sized), strict=True))

    def _list(self, place: int, cell: str, scale: Scale) -> str:
        """A cell such as [834.0, 222.0, 56.0, 36.0], whose numbers are x and y by turns."""
        texts, step = NUMBER.findall(cell), 4 if names_boxes(self.names[place]) else 2
        inner = re.findall(r"[\[(]([^\[\]()]+)[\])]", cell) or [cell]
        if any(len(NUMBER.findall(each)) % step for each in inner) or (
            texts and re.search("[a-df-z]", cell, re.I)
        ):
            raise UntrueError(f"its {self.names[place]} of {scale.key} is in an unknown layout")
        numbers, whole = [*map(float, texts)], all(map(_is_whole, texts))
        moved = [scale.along(n % 2, number) for n, number in enumerate(numbers)]
        for first in range(0, len(numbers), 4) if step == 4 else ():
            moved[first : first + 4] = scale.box(numbers[first : first + 4], whole)
        each = iter(moved)
        return NUMBER.sub(lambda old: str(round(next(each)) if whole else float(next(each))), cell)


def _spelled(value: float, like: str) -> str:
    """A whole number stays whole, for `int(cell)`."""
    text = str(round(value) if _is_whole(like) else float(value))
    return text.replace(".", ",") if "," in like else text


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdecimal()
