"""`fmtbench-index.npz`: where each sample's bytes lie, its small fields, and its key."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import cause
from fmtbench.core.manifest import Manifest, damaged
from fmtbench.core.schema import Field
from fmtbench.core.strings import Strings

INDEX = "fmtbench-index.npz"
# `file` counts into the manifest's list of files.
RANGE = np.dtype([("file", "<u4"), ("offset", "<i8"), ("length", "<u4")])
# A label would cost as many storage requests as its image, so fields up to this size are copied
# into the index and kept in memory.
INLINE_BYTES = 128


def is_inline(field: Field) -> bool:
    return field.dense and field.nbytes <= INLINE_BYTES


def write_index(path: Path, columns: Columns, keys: Strings) -> None:
    """`columns` holds the values of each inline field and the ranges of every other."""
    arrays = {f"field.{name}": column for name, column in columns.items()}
    arrays |= {"keys.text": np.frombuffer(keys.text, np.uint8), "keys.offsets": keys.offsets}
    np.savez(path, **arrays)  # type: ignore[arg-type]


def read_arrays(path: Path, names: Sequence[str]) -> list[Array]:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            return [archive[name] for name in names]
    except (
        *(OSError, EOFError, KeyError, TypeError, ValueError),
        *(MemoryError, RuntimeError, zipfile.BadZipFile),
    ) as error:
        raise damaged(path, cause(error)) from error


def read_keys(path: Path) -> Strings:
    text, offsets = read_arrays(path, ["keys.text", "keys.offsets"])
    return Strings(text.tobytes(), offsets)


def read_columns(folder: Path, manifest: Manifest, names: Sequence[str]) -> Columns:
    """Columns of the index, checked: the direct reader trusts these ranges with raw memory."""
    path = folder / INDEX
    columns = dict(zip(names, read_arrays(path, [f"field.{n}" for n in names]), strict=True))
    sizes = np.array([file.size for file in manifest.files])
    for name, column in columns.items():
        field = manifest.fields[name]
        if is_inline(field):
            sound = (column.dtype, column.shape) == (
                np.dtype(field.dtype),
                (manifest.count, *(field.shape or ())),
            )
        else:
            sound = (
                (column.dtype, column.shape) == (RANGE, (manifest.count,))
                and column["file"].max() < len(sizes)
                and column["offset"].min() >= 0
                and (column["offset"] <= sizes[column["file"]] - column["length"]).all()
                and (not field.dense or (column["length"] == field.nbytes).all())
            )
        if not sound:
            raise damaged(path, f"its field {name!r} does not agree with the manifest")
    return columns
