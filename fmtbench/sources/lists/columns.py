"""Which columns of a list file make which fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np

from fmtbench.core.errors import UsageError, require_choice
from fmtbench.sources.lists.grid import Column, Grid
from fmtbench.sources.lists.numbers import CellError, only_numbers
from fmtbench.sources.roles import suggests
from fmtbench.sources.walk import is_array

FILE_KINDS = ("image", "mask", "array")
# Four columns, as two corners or as a corner and a size.
BOX_TYPES = ("boxes", "xywh")
_NUMBERS = (
    "bool",
    *(f"{u}int{b}" for u in ("", "u") for b in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
)


@dataclass(frozen=True)
class Wanted:
    """A field's type is one that --columns takes, or None to go by the data."""

    name: str
    type: str | None
    # None is one number, as against a vector of one.
    count: int | None = None


Assignment = list[tuple[Wanted, list[Column]]]


def parse_columns(text: str) -> list[Wanted]:
    wanted = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*([^:]+):(\w+)(?::([1-9]\d{0,6}))?\s*", item)
        if not match:
            raise UsageError(
                f"Cannot read {item!r} in --columns. Give NAME:TYPE or NAME:TYPE:COUNT for each "
                "field, as in label:int64,box:float32:4."
            )
        name, kind, count = match.groups()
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
        wanted.append(Wanted(name, kind, int(count) if count else None))
    return wanted


def assign(grid: Grid, wanted: list[Wanted], by_heading: bool = False) -> Assignment:
    """With `by_heading`, columns that are not asked for otherwise keep their own names."""
    files = [column for column in grid.columns if column.holds_files]
    others = [column for column in grid.columns if not column.holds_files]
    given = [each for each in wanted if each.type not in FILE_KINDS]
    assigned = _files(files, [each for each in wanted if each.type in FILE_KINDS])
    if given:
        assigned += _by_spec(others, given)
    else:
        captions = [c for c in others if suggests(c.name, "text", heading=True)]
        others = [c for c in others if not any(c is caption for caption in captions)]
        assigned += _by_heading(others) if by_heading else _by_convention(grid, others)
        assigned += _captions(captions)
    assigned = [pair for pair in assigned if pair[0].type != "skip"]
    names = [each.name for each, _ in assigned]
    if len(set(names)) < len(names):
        raise UsageError(f"Two fields share a name in {', '.join(names)}. Rename one in --columns.")
    return assigned


def _files(columns: list[Column], wanted: list[Wanted]) -> Assignment:
    if len(wanted) > len(columns):
        problem = f"it has {len(columns)} paths, and --columns names {len(wanted)}."
        raise CellError(0, problem)
    by_name = {each.name.lower(): each for each in wanted if _named(columns, each)}
    # Those that match no heading describe the last columns, so `mask:mask` alone is enough.
    rest = [each for each in wanted if each.name.lower() not in by_name]
    given = [by_name.get(column.name) or (rest.pop() if rest else None) for column in columns[::-1]]
    masks = [column for column in columns if suggests(column.name, "mask", heading=True)]
    masks = masks[1:] if len(masks) == len(columns) else masks
    assigned: Assignment = []
    for column, each in zip(columns, reversed(given), strict=True):
        kind = "array" if is_array(column.cells[0]) else "image"
        kind = "mask" if any(column is mask for mask in masks) else kind
        stem = "mask" if kind == "mask" else "image"
        earlier = sum((other.type == "mask") == (stem == "mask") for other, _ in assigned)
        assigned.append((each or Wanted(f"{stem}{earlier + 1 if earlier else ''}", kind), [column]))
    # Keys come from the first, which should be an image.
    return sorted(assigned, key=lambda pair: pair[0].type == "mask")


def _named(columns: Sequence[Column], wanted: Wanted) -> list[Column]:
    """The columns from the one that is headed with this field's name."""
    for place, column in enumerate(columns):
        if column.name == wanted.name.lower():
            return list(columns[place : place + (wanted.count or 1)])
    is_caption = (wanted.name, wanted.type) in (("text", "text"), ("text", "skip"))
    return [c for c in columns if is_caption and suggests(c.name, "text", heading=True)][:1]


def _by_spec(columns: list[Column], wanted: list[Wanted]) -> Assignment:
    taken = {id(column) for each in wanted for column in _named(columns, each)}
    rest = [column for column in columns if id(column) not in taken]
    needed = sum(each.count or 1 for each in wanted if not _named(columns, each))
    short = any(0 < len(_named(columns, each)) < (each.count or 1) for each in wanted)
    if short or (needed and needed != len(rest)):
        raise CellError(
            0,
            f"it has {len(columns)} values beside its paths, and --columns describes "
            f"{sum(each.count or 1 for each in wanted)}. Use NAME:skip for any not wanted.",
        )
    return [(w, _named(columns, w) or [rest.pop(0) for _ in range(w.count or 1)]) for w in wanted]


def _captions(columns: list[Column]) -> Assignment:
    """The one so headed is `text`, or else the first. Others keep their headings."""
    ordered = sorted(columns, key=lambda column: column.name != "text")
    names = {_field_name(c) if place else "text": c for place, c in enumerate(ordered)}
    return [(Wanted(name, "text"), [column]) for name, column in names.items()]


def _field_name(column: Column) -> str:
    return re.sub(r"\W+", "_", column.name).strip("_")[:64]


def _by_heading(columns: list[Column]) -> Assignment:
    """Nested values are left out, and so are numbers that some sample lacks."""
    fields: dict[str, tuple[Wanted, list[Column]]] = {}
    for column in columns:
        name, numeric = _field_name(column), mostly_numeric(column)
        if suggests(column.name, "label", heading=True) and "label" not in fields:
            name, kind = "label", None if numeric else "str"
        else:
            kind = None if numeric and column.declared is not str else "text"
        whole = kind == "text" or all(column.cells)
        if whole and column.declared is not dict and name not in ("", "index", "image", *fields):
            fields[name] = Wanted(name, kind), [column]
    return [*fields.values()]


def _by_convention(grid: Grid, columns: list[Column]) -> Assignment:
    """The label is the column so headed, or else the first. Other numbers are `values`."""
    # An empty column is padding, unless it is where the labels should be.
    labels = [column for column in columns if suggests(column.name, "label", heading=True)]
    columns = [c for c in columns if c.cells.text or any(c is each for each in labels)]
    headed = any(column.name for column in grid.columns)
    useful = [column for column in columns if not (headed and _numbers_rows(column))]
    if not useful:
        return []
    label = min(labels, key=lambda column: column.name != "label") if labels else useful[0]
    rest = [c for c in useful if c is not label and not any(c is each for each in labels)]
    texts = [column for column in rest if not mostly_numeric(column)]
    if texts and not labels and (not headed or mostly_numeric(label)):
        raise CellError(
            0,
            f"the label could be {label.cells[0]!r} or {texts[0].cells[0]!r}. Say which with "
            "--columns, as in box:float32:4,label:str or label:int64,note:skip.",
        )
    numbers = [column for column in rest if mostly_numeric(column)]
    if not mostly_numeric(label):
        check_spelling(label)
    assigned = [(Wanted("label", None if mostly_numeric(label) else "str"), [label])]
    return assigned + [(Wanted("values", "float32", len(numbers)), numbers)] * bool(numbers)


def check_spelling(label: Column) -> None:
    """Typed labels drift, and "Cat" beside "cat" would silently make another class."""
    spellings: dict[str, str] = {}
    for row, cell in enumerate(label.cells):
        first = spellings.setdefault(normalize("NFKC", cell).casefold().rstrip("."), cell)
        if normalize("NFC", first) != normalize("NFC", cell):
            raise CellError(
                row,
                f"is {cell!r} the same class as {first!r}? Spell them alike, or if they differ, "
                "say so by naming the fields, as in --columns label:str.",
            )


def _numbers_rows(column: Column) -> bool:
    named = suggests(column.name, "key", heading=True)
    return named and len(set(column.cells)) == len(column.cells)


def mostly_numeric(column: Column) -> bool:
    """So that one typo is an error, and does not turn a column of numbers into class names."""
    spread = np.unique(np.linspace(0, len(column.cells) - 1, 200).astype(int)).tolist()
    cells = [cell for row in spread if (cell := column.cells[row])]
    return 2 * sum(map(only_numbers, cells)) >= len(cells)
