"""Which of a foreign dataset's columns become which fields."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from shlex import quote
from string import digits

import numpy as np

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.schema import BANDS, LOSSLESS, MODES, Field, listed_field
from fmtbench.formats import layout as layouts
from fmtbench.formats.grouping import EVERY
from fmtbench.formats.layout import Layout
from fmtbench.formats.scanning import KEY
from fmtbench.formats.survey import FREE_TEXT, NUMBERS, PICTURES, TEXT, Column
from fmtbench.sources.options import FieldMap
from fmtbench.sources.roles import MASK_FIELDS, ROLES, channel_axis, names_a_mask, role_of, suggests
from fmtbench.sources.splits import split_of

_BY_CODE = "give fmtbench.convert a Python dataset that reads it"


def parse_map(fields: FieldMap | None) -> dict[str, str]:
    if not isinstance(fields, str):
        return dict(fields or {})
    pairs = [[side.strip() for side in item.split("=", 1)] for item in fields.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise UsageError(
            f"Cannot read --fields {fields}. Give each field once, with its name in the files, as "
            "in image=pixels,label=digit."
        )
    return dict(pairs)


def listing(columns: Mapping[str, Column]) -> str:
    shown = [f"{name} ({column})" for name, column in columns.items() if name != KEY]
    return (
        ", ".join(shown[:30] + [f"and {len(shown) - 30:,} more"] * (len(shown) > 30)) or "no values"
    )


def choose(
    where: str,
    columns: Mapping[str, Column],
    counts: tuple[int, ...] | None,
    given: dict[str, str],
    by_pattern: bool,
) -> dict[str, str]:
    """The column of each field. `counts` are the files' samples, where they have such a count."""
    given = {name: _within(name, theirs, columns) for name, theirs in given.items()}
    for name, theirs in given.items():
        if theirs not in columns or not _fits(name, columns[theirs], named=True):
            raise UsageError(
                f"--fields cannot make {name} of {theirs!r}. {where} holds: {listing(columns)}."
            )
    chosen = dict(given)
    # The test set's labels are not those of the training set's images, though they be as many.
    if split := split_of(given.get("image", "")):
        columns = {
            n: c for n, c in columns.items() if n in given.values() or split_of(n) in (split, "")
        }
    for role in (role for role in ROLES if role not in given):
        free = {n: c for n, c in columns.items() if n not in chosen.values() and _fits(role, c)}
        found = _by_name(role, free)
        if role == "image" and not found:
            found = [name for name, column in free.items() if _looks_like_images(column)]
            others = [name for name in found if not names_a_mask(name)]
            found = others if len(others) == 1 else found
        if len(found) > 1:
            likely = min(found, key=lambda name: split_of(name) != "train")
            each = _pattern_of(found) if by_pattern and role == "image" else None
            raise SourceError(
                f"The {role} of {where} could be {' or '.join(found[:8])}. Say which, as in "
                f"--fields {quote(f'{role}={likely}')}. "
                + (
                    f"If each is one sample, give --fields {quote(f'image={each}')}. "
                    if each
                    else ""
                )
                + f"It holds: {listing(columns)}."
            )
        if found and (role != "mask" or "image" in chosen):
            chosen[role] = found[0]
    if "image" not in chosen and "label" not in given and chosen.get("label", "")[-1:] == "y":
        del chosen["label"]  # Beside no image, x and y are as likely to be any two numbers.
    rest = {n: c for n, c in columns.items() if n not in chosen.values() and c.holds in _TENSORS}
    if not rest and not any(columns[theirs].holds in _TENSORS for theirs in chosen.values()):
        mixed = by_pattern and any(
            f"{PICTURES} and" in c.holds or f"and {PICTURES}" in c.holds for c in columns.values()
        )
        raise SourceError(
            f"{where} holds nothing that makes a tensor, only: {listing(columns)}. "
            + (
                "Say which of its names are images, as in --fields 'image=img_*,label=y_*'."
                if mixed
                else f"Give a dataset of images or numbers, or {_BY_CODE}."
            )
        )
    _require_images(where, columns, chosen)
    lengths = Counter(
        c.counts for c in [*map(columns.get, chosen.values())][:1] or rest.values() if c
    )
    counts = counts or lengths.most_common(1)[0][0]
    for name, theirs in chosen.items():
        if columns[theirs].counts != counts:
            raise SourceError(
                f"{where} has {sum(counts):,} samples, and {sum(columns[theirs].counts):,} values "
                f"of {theirs}, its {name}. Complete it, or choose another with --fields. "
                f"It holds: {listing(columns)}."
            )
    # Beside an image, a value that varies in shape would keep the samples from batching.
    kept = [
        n for n, c in rest.items() if c.counts == counts and ("image" not in chosen or _batches(c))
    ]
    for theirs in kept:
        names = (re.sub(r"\W+", "_", each).strip("_") for each in (_last(theirs), theirs))
        with suppress(StopIteration):
            chosen[next(name for name in names if _is_free(name, chosen))] = theirs
    if "image" in chosen and "text" not in chosen:
        texts = (n for n, c in columns.items() if c.texts and c.counts == counts)
        captions = _by_name("text", {n: columns[n] for n in texts if n not in chosen.values()})
        chosen |= {"text": captions[0]} if captions else {}
    if not chosen:
        raise SourceError(f"No value of {where} is in all its samples: {listing(columns)}.")
    return dict(sorted(chosen.items(), key=lambda pair: (pair[0] != "image", pair[0] != "label")))


_TENSORS = (NUMBERS, PICTURES)


def _last(name: str) -> str:
    """Its last step, less any mark of a pattern."""
    if EVERY not in name:
        return name.rpartition("/")[2]
    return re.split("[/@]", name.replace(EVERY, "").strip("/"))[-1]


def _pattern_of(names: list[str]) -> str | None:
    if any(EVERY in name or split_of(name) for name in names):
        return None
    start = commonprefix(names).rstrip(digits)  # noqa: RUF071
    ends = [name[len(start) + 1 :][::-1] for name in names]
    return start + EVERY + commonprefix(ends)[::-1].lstrip(digits)  # noqa: RUF071


def _within(role: str, theirs: str, columns: Mapping[str, Column]) -> str:
    """A pattern of entries that each hold a whole record stands for the record's own column."""
    if EVERY not in theirs or theirs in columns:
        return theirs
    start = "" if theirs == EVERY else f"{theirs}/"
    inner = {n.removeprefix(start): c for n, c in columns.items() if n.startswith(start)}
    return start + found[0] if len(found := _by_name(role, inner)) == 1 else theirs


def _require_images(where: str, columns: Mapping[str, Column], chosen: dict[str, str]) -> None:
    """Labels alone, beside images that cannot be read, are not what anyone wants."""
    unread = {n: c for n, c in columns.items() if c.holds not in (*_TENSORS, TEXT)}
    if "image" not in chosen and (found := _by_name("image", unread)):
        raise SourceError(
            f"The {found[0]} of {where} is neither image files nor numbers of a known shape. "
            f"It holds: {listing(columns)}. Name another with --fields image=NAME."
        )
    unread = {n: c for n, c in unread.items() if EVERY in n and n not in chosen.values()}
    if "label" not in chosen and (found := _by_name("label", unread)):
        raise SourceError(
            f"The {found[0]} of {where} is neither numbers nor class names. It holds: "
            f"{listing(columns)}. Take text as it is with --fields {quote(f'text={found[0]}')}, "
            f"or {_BY_CODE}."
        )


def _by_name(role: str, columns: Mapping[str, Column]) -> list[str]:
    if role in columns:
        return [role]
    whole = [n for n in columns if suggests(n.lower(), role) or (EVERY in n and role_of(n) == role)]
    nested = (name for name in columns if name.count("/") == 1 and EVERY not in name)
    return whole or [n for n in nested if suggests(n.lower().partition("/")[2], role)]


def _fits(role: str, column: Column, named: bool = False) -> bool:
    if column.holds in (TEXT, FREE_TEXT):
        return column.holds == TEXT if role == "label" else role not in ROLES
    if column.holds != NUMBERS or named or role == "label":
        return column.holds in _TENSORS
    return _is_mask(column) if role == "mask" else column.shape not in ((), (1,))


def _looks_like_images(column: Column) -> bool:
    rank = len(column.shape or ())
    return column.holds == PICTURES or rank > 2 or (rank == 2 and column.dtype == "|u1")


def _is_mask(column: Column) -> bool:
    return len(column.shape or ()) == 2 and np.dtype(column.dtype).kind in "iu"


def _batches(column: Column) -> bool:
    return column.holds == PICTURES or (min(column.shape or (1,)) > 0 and column.shape is not None)


def _is_free(name: str, chosen: Mapping[str, str]) -> bool:
    reserved = (*chosen, *ROLES, "index")
    return re.fullmatch(r"[^\W_]\w{0,63}", name) is not None and name not in reserved


def key_column(columns: Mapping[str, Column], counts: tuple[int, ...]) -> Column | None:
    texts = {n: c for n, c in columns.items() if c.holds == TEXT and c.counts == counts}
    return texts.get(KEY) or next((c for n, c in texts.items() if suggests(n, "key")), None)


def has_image(chosen: Mapping[str, str], columns: Mapping[str, Column], planes: str | None) -> bool:
    return "image" in chosen and field_of("image", columns[chosen["image"]], planes)[0].picture


def field_of(
    name: str, column: Column, planes: str | None, image: Field | None = None
) -> tuple[Field, Layout | None]:
    """With the way from its stored numbers, unless it is stored as files.

    Beside `image`, a column such as `annotation` is a mask.
    """
    shape, is_mask = column.shape, name in MASK_FIELDS
    if image and image.picture and names_a_mask(name):
        # Numbers must have the image's size, which an attention mask has not.
        sides = image.shape[:2] if image.shape else (-1, -1)
        is_mask |= column.holds == PICTURES or shape == sides
    if column.holds in (TEXT, FREE_TEXT):
        return listed_field(name, "text"), None
    if column.holds == PICTURES:
        size = shape if shape and min(shape) > 0 else None
        dtype = np.dtype(column.dtype or "uint8").name
        if is_mask and column.mode is not None:
            return Field(name, "mask", dtype, size and size[:2], "original"), None
        if column.mode is None:
            return Field(name, "mask" if is_mask else "image", dtype, size, "original", BANDS), None
        if column.mode != BANDS:
            size = size and (*size[:2], MODES[column.mode][1])
        return Field(name, "image", dtype, size, "original", column.mode, rule=LOSSLESS), None
    dtype, kind, reorder = np.dtype(column.dtype).name, "array", layouts.AS_IS
    if shape == (1,):
        reorder = layouts.TO_SCALAR
    elif is_mask and _is_mask(column):
        kind = "mask"
    elif shape and re.fullmatch(r"image\d*", name):
        kind, reorder = _as_image(dtype, shape, planes)
    layout = Layout(column.dtype, shape or (), reorder)
    delivered = layout.delivered
    mode = next(m for m in MODES if MODES[m] == (dtype, delivered[2])) if kind == "image" else None
    fixed = shape is not None and min(delivered, default=1) > 0
    return Field(name, kind, dtype, delivered if fixed else None, "raw", mode), layout


def _as_image(dtype: str, shape: tuple[int, ...], planes: str | None) -> tuple[str, str]:
    if len(shape) == 2 and (dtype, 1) in MODES.values():
        return "image", layouts.ADD_CHANNEL
    ends = (0,) if planes else (0, 2) if shape[-1] < shape[0] else (2, 0)
    axis = channel_axis(shape, ends)
    if axis is not None and (dtype, shape[axis]) in MODES.values():
        return "image", layouts.AS_IS if axis else planes or layouts.FROM_PLANES
    # Numbers that are not pixels stay as they are, but come channels first like any image.
    return "array", layouts.TO_PLANES if axis else layouts.AS_IS
