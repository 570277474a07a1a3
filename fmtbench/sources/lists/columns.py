"""Which columns of a list file make which fields."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice

from fmtbench.core.errors import UsageError, require_choice
from fmtbench.sources.files.walk import is_array
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.grid import Column, Grid
from fmtbench.sources.lists.labels import choose_label, headed_label, other_columns
from fmtbench.sources.lists.numbers import CellError, looks_numeric, mostly_numeric
from fmtbench.sources.roles import box_headings, suggests

FILE_KINDS = ("image", "mask", "array")
# Four columns, as two corners or as a corner and a size.
BOX_TYPES = ("boxes", "xywh")
_WHOLE = tuple(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))
_NUMBERS = ("bool", *_WHOLE, "float16", "float32", "float64")
# More columns of numbers than this are a vector, whatever their headings.
_MOST_NAMED = 16


@dataclass(frozen=True)
class Wanted:
    """A field's type is one that --columns takes, or None to go by the data."""

    name: str
    type: str | None
    # None is one number, as against a vector of one.
    count: int | None = None
    # The heading or the number of its first column, if it was given one.
    heading: str | None = None


_NO_LABEL = Wanted("label", "skip")
Assignment = list[tuple[Wanted, list[Column]]]


def parse_columns(text: str) -> tuple[list[Wanted], str | None]:
    """The fields, and the number that a blank cell stands for."""
    wanted, blank = [], None
    for item in map(str.strip, text.split(",")):
        if item.startswith("blank=") and looks_numeric(value := item.removeprefix("blank=")):
            blank = value.lower()
            continue
        match = re.fullmatch(r"([^:=]+)(?:=([^:]+))?:(\w+)(?::([1-9]\d{0,6}))?", item)
        if not match:
            raise UsageError(
                f"Cannot read {item!r} in --columns. Give NAME:TYPE or NAME:TYPE:COUNT for each "
                "field, as in label:int64,box:float32:4, NAME=HEADING:TYPE, or blank=NUMBER."
            )
        name, heading, kind, count = match.groups()
        kind = {"int": "int64", "float": "float32"}.get(kind, kind)
        require_choice(
            "type of column", kind, (*FILE_KINDS, *BOX_TYPES, "str", "text", "skip", *_NUMBERS)
        )
        if kind == "str" and name != "label":
            raise UsageError(
                f"Only the label can name classes. Use label:str, {name}:text or {name}:skip."
            )
        if count and kind in (*FILE_KINDS, "str", "text"):
            raise UsageError(f"{item!r} cannot have a count. Name each such column by itself.")
        count = "4" if kind in BOX_TYPES else count
        wanted.append(Wanted(name, kind, int(count) if count else None, heading))
    return wanted, blank


def assign(grid: Grid, wanted: list[Wanted], by_heading: bool = False) -> Assignment:
    """With `by_heading`, columns that are not asked for otherwise keep their own names."""
    files = [column for column in grid.columns if column.holds_files]
    others = [column for column in grid.columns if not column.holds_files]
    given = [each for each in wanted if each.type not in FILE_KINDS]
    assigned = _files(grid.files, files, [each for each in wanted if each.type in FILE_KINDS])
    skipped = [_named(others, each) if each.type == "skip" else [] for each in given]
    if not all(own or each == _NO_LABEL for each, own in zip(given, skipped, strict=True)):
        assigned += _by_spec(others, given)
    else:
        # Columns to skip leave the rules for the others as they are.
        dropped, labelled = {*chain(*skipped)}, _NO_LABEL not in given
        others = [column for column in others if column not in dropped]
        captions = [c for c in others if suggests(c.name, "text", heading=True)]
        others = [c for c in others if not suggests(c.name, "text", heading=True)]
        assigned += _by_heading(others, labelled) if by_heading else _usual(grid, others, labelled)
        assigned += _captions(captions)
    assigned = [pair for pair in assigned if pair[0].type != "skip"]
    names = [each.name for each, _ in assigned]
    if len(set(names)) < len(names):
        raise UsageError(f"Two fields share a name in {', '.join(names)}. Rename one in --columns.")
    return assigned


def unskipped(grid: Grid, wanted: list[Wanted]) -> list[Column]:
    """The first column under each heading, but for files, nested values and those to skip."""
    plain = [c for c in grid.columns if c.name and not c.holds_files and c.declared is not dict]
    skipped = {c for each in wanted if each.type == "skip" for c in _named(plain, each)}
    named = {column.name: column for column in reversed(plain) if column not in skipped}
    return [*reversed(named.values())]


def _files(files: Files, columns: list[Column], wanted: list[Wanted]) -> Assignment:
    if len(wanted) > len(columns):
        problem = f"it has {len(columns)} paths, and --columns names {len(wanted)}."
        raise CellError(0, problem)
    named = {column: each for each in wanted for column in _named(columns, each)}
    # Those that match no heading describe the last columns, so `mask:mask` alone is enough.
    rest = [each for each in wanted if each not in named.values()]
    given = [named.get(column) or (rest.pop() if rest else None) for column in columns[::-1]]
    masks = {column for column in columns if suggests(column.name, "mask", heading=True)}
    masks -= {*columns[:1]} if len(masks) == len(columns) else set()
    assigned, seen = Assignment(), Counter[str]()
    for column, each in zip(columns, reversed(given), strict=True):
        kind = "array" if is_array(files.path(column.cells[0])) else "image"
        kind = "mask" if column in masks else kind
        stem = "mask" if kind == "mask" else "image"
        each = each or Wanted(f"{stem}{seen[stem] + 1 if seen[stem] else ''}", kind)
        seen["mask" if each.type == "mask" else "image"] += 1
        assigned.append((each, [column]))
    # Keys come from the first, which should be an image.
    return sorted(assigned, key=lambda pair: pair[0].type == "mask")


def _named(columns: list[Column], wanted: Wanted) -> list[Column]:
    """The columns from the one that has this field's heading or number, or else its name."""
    heading = (wanted.heading or wanted.name).lower()
    found = [c for c in columns if c.name == heading]
    found = found or [c for c in columns if str(c.place) == wanted.heading]
    if wanted.heading and not found:
        known = ", ".join(map(str, columns[:20]))
        raise CellError(0, f"--columns asks for {wanted.heading!r}, which is not among: {known}.")
    if not found and (wanted.name, wanted.type) in (("text", "text"), ("text", "skip")):
        found = [column for column in columns if suggests(column.name, "text", heading=True)]
    return columns[columns.index(found[0]) :][: wanted.count or 1] if found else []


def _by_spec(columns: list[Column], wanted: list[Wanted]) -> Assignment:
    named = [(each, _named(columns, each)) for each in wanted]
    taken = {column for _, own in named for column in own}
    rest = [column for column in columns if column not in taken]
    needed = sum(each.count or 1 for each, own in named if not own)
    for each, own in (pair for pair in named if 0 < len(pair[1]) < (pair[0].count or 1)):
        raise CellError(0, f"it has no {each.count} values from {own[0]} on. Correct --columns.")
    if needed not in (0, len(rest)):
        raise CellError(
            0,
            f"it has {len(columns)} values beside its paths, and --columns describes "
            f"{sum(each.count or 1 for each in wanted)}. Use NAME:skip for any not wanted, or give "
            "each field the heading or the number of its column, as in label=2:str.",
        )
    left = iter(rest)
    return [(each, own or [*islice(left, each.count or 1)]) for each, own in named]


def _captions(columns: list[Column]) -> Assignment:
    """The one so headed is `text`, or else the first. Others keep their headings."""
    ordered = sorted(columns, key=lambda column: column.name != "text")
    names = {_field_name(c) if place else "text": c for place, c in enumerate(ordered)}
    return [(Wanted(name, "text"), [column]) for name, column in names.items()]


def _field_name(column: Column) -> str:
    return re.sub(r"\W+", "_", column.name).strip("_")[:64]


def _label(column: Column | None) -> Assignment:
    kind = None if column is None or mostly_numeric(column.cells) else "str"
    return [(Wanted("label", kind), [column])] if column else []


def _named_fields(columns: list[Column]) -> dict[str, Column]:
    """Those whose headings can name a field, by that name."""
    taken, fields = ("", "index", "image", "label", "values", "mask", "boxes"), dict[str, Column]()
    for column in (column for column in columns if _field_name(column) not in taken):
        fields.setdefault(_field_name(column), column)
    return fields


def _by_heading(columns: list[Column], labelled: bool) -> Assignment:
    """Nested values are left out, and so are numbers that some sample lacks."""
    label = headed_label([c for c in columns if c.name == "label"] or columns)
    assigned = _label(label if labelled else None)
    for name, column in _named_fields([c for c in columns if c is not label]).items():
        is_text = column.declared is str or not mostly_numeric(column.cells)
        if column.declared is not dict and (is_text or all(column.cells)):
            assigned.append((Wanted(name, "text" if is_text else None), [column]))
    return assigned


def _usual(grid: Grid, columns: list[Column], labelled: bool) -> Assignment:
    """Other numbers keep their headings, but those such as x and y, or with none, are `values`."""
    label, rest = choose_label(grid, columns) if labelled else (None, other_columns(grid, columns))
    rest = rest if labelled or grid.header_line else rest[1:]
    numbers = [column for column in rest if mostly_numeric(column.cells)]
    box, _ = box_headings([column.name for column in numbers]) or ([], False)
    own = [c for at, c in enumerate(numbers) if not (at in box or suggests(c.name, "part", True))]
    named = _named_fields(own) if len(own) <= _MOST_NAMED else {}
    vector = [column for column in numbers if column not in named.values()]
    return [
        *_label(label),
        *[(Wanted("values", "float32", len(vector)), vector)] * bool(vector),
        *((Wanted(name, None), [column]) for name, column in named.items()),
    ]
