"""`fmtbench-index.npz`: where each sample's bytes lie, its small fields, and its key.

Every array has a row for each sample in the order of the files.
"""

import hashlib
import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.errors import OutOfMemoryError, blame_machine, cause
from fmtbench.core.manifest import File, Manifest, damaged, sha256_of
from fmtbench.core.origins import Origins
from fmtbench.core.schema import Field, name_of
from fmtbench.core.strings import Strings

INDEX = "fmtbench-index.npz"
# `file` counts into the manifest's list of files.
RANGE = np.dtype([("file", "<u4"), ("offset", "<i8"), ("length", "<u4")])
# A label would cost as many storage requests as its image, so fields up to this size are copied
# into the index and kept in memory.
INLINE_BYTES = 128
# For each sample, the low bits of a checksum of its values, or 0 where that is not known.
CHECK = np.dtype("<u2")
# Datasets of versions 1 and 2 lack some of these.
_OPTIONAL = {"checks", "order", "digests", "origins", "sizes"}


def is_inline(field: Field) -> bool:
    return field.dense and field.nbytes <= INLINE_BYTES


def ranges_of(files: Any, offsets: Any, lengths: Any) -> Array:
    ranges = np.empty(len(offsets), RANGE)
    ranges["file"], ranges["offset"], ranges["length"] = files, offsets, lengths
    return ranges


def arrays_of(name: str, strings: Strings) -> Columns:
    return {
        f"{name}.text": np.frombuffer(strings.text, np.uint8),
        f"{name}.offsets": strings.offsets,
    }


def table_arrays(table: Columns) -> Columns:
    """By number, since a heading may hold any character."""
    arrays: Columns = {}
    for number, column in enumerate(table.values()):
        if column.dtype == object:
            text = Strings.of(column)
            arrays[f"column.{number}.text"] = np.frombuffer(text.text, np.uint8)
            arrays[f"column.{number}"] = text.offsets
        else:
            arrays[f"column.{number}"] = column
    return arrays


def compact(order: Array) -> Array:
    return order.astype(np.min_scalar_type(len(order)))


def write_index(path: Path, columns: Columns, keys: Strings, **more: Array) -> None:
    """`columns` holds the values of each inline field and the ranges of every other."""
    arrays = {f"field.{name}": column for name, column in columns.items()}
    arrays |= arrays_of("keys", keys)
    path.unlink(missing_ok=True)  # A writer that stalled may have it open.
    np.savez(path, **arrays, **more)  # type: ignore[arg-type]


@dataclass(frozen=True)
class IndexFile:
    path: Path | str
    # Of one that is not on a disk.
    content: bytes | None = None

    def arrays(self, names: Sequence[str]) -> list[Array]:
        try:
            with (
                open(self.path, "rb") if self.content is None else io.BytesIO(self.content) as file,
                np.load(file, allow_pickle=False) as archive,
            ):
                lacking = _OPTIONAL - {*archive.files}
                return [np.empty(0, CHECK) if n in lacking else archive[n] for n in names]
        except MemoryError as error:
            raise OutOfMemoryError(
                f"Cannot load {self.path}: out of memory. If there is plenty, check the file with "
                "`fmtbench verify`."
            ) from error
        except (
            *(OSError, EOFError, KeyError, TypeError, ValueError),
            *(RuntimeError, zipfile.BadZipFile),
        ) as error:
            blame_machine(error, f"load {self.path}")
            raise damaged(self.path, cause(error)) from error

    def sha256(self) -> str:
        if self.content is None:
            return sha256_of(Path(self.path))
        return hashlib.sha256(self.content).hexdigest()

    def keys(self) -> Strings:
        return self.strings("keys")

    def strings(self, name: str) -> Strings:
        text, offsets = self.arrays([f"{name}.text", f"{name}.offsets"])
        return Strings(text.tobytes(), offsets)

    def _optional(self, name: str, count: int, end: int) -> Array | None:
        """A whole number below `end` for each sample."""
        (array,) = self.arrays([name])
        if array.shape == (0,):
            return None
        if array.dtype.kind != "u" or array.shape != (count,) or int(array.max()) >= end:
            raise damaged(self.path, f"its {name} do not agree with the manifest")
        return array

    def checks(self, count: int) -> Array:
        checks = self._optional("checks", count, 2**16)
        return np.zeros(count, CHECK) if checks is None else checks

    def digests(self, count: int) -> Array:
        """Of each sample as its source had it, or 0 where that is not known."""
        digests = self._optional("digests", count, 2**64)
        return np.zeros(count, np.uint64) if digests is None else digests

    def order(self, count: int) -> Array:
        """The number of the sample in each row."""
        if (order := self._optional("order", count, count)) is None:
            return np.arange(count)
        order = order.astype(np.int64)
        if np.count_nonzero(np.bincount(order)) != count:
            raise damaged(self.path, "its order does not give each sample once")
        return order

    def origins(self, manifest: Manifest) -> Origins:
        end = len(manifest.origins)
        numbers = self._optional("origins", manifest.count, end) if end else None
        return (
            Origins.one(manifest.count) if numbers is None else Origins(manifest.origins, numbers)
        )

    def sizes(self, manifest: Manifest) -> Array:
        """The height and the width of each sample's first image, or 0 where that is not known."""
        name = name_of("image", manifest.fields)
        shape = manifest.fields[name].shape if name else (0, 0)
        (sizes,) = [np.tile(shape[:2], (manifest.count, 1))] if shape else self.arrays(["sizes"])
        if sizes.shape not in ((0,), (manifest.count, 2)) or sizes.dtype.kind not in "iu":
            raise damaged(self.path, "its sizes do not agree with the manifest")
        return sizes.astype(np.int64) if len(sizes) else np.zeros((manifest.count, 2), np.int64)

    def table(self, manifest: Manifest, names: Sequence[str]) -> Columns:
        """Some of the manifest's `columns`."""
        numbers, table = {name: n for n, name in enumerate(manifest.columns)}, {}
        stored = self.arrays([f"column.{numbers[name]}" for name in names])
        for name, column in zip(names, stored, strict=True):
            if column.shape == (manifest.count + 1,) and column.dtype == np.int64:
                (text,) = self.arrays([f"column.{numbers[name]}.text"])
                column = objects(Strings(text.tobytes(), column))
            if column.shape != (manifest.count,):
                raise damaged(self.path, f"its column {name!r} does not agree with the manifest")
            table[name] = column
        return table

    def columns(self, manifest: Manifest, names: Sequence[str]) -> Columns:
        """Checked, since the direct reader trusts these ranges with raw memory."""
        columns = dict(zip(names, self.arrays([f"field.{name}" for name in names]), strict=True))
        for name, column in columns.items():
            if not _agrees(column, manifest.fields[name], manifest):
                raise damaged(self.path, f"its field {name!r} does not agree with the manifest")
        return columns


def _agrees(column: Array, field: Field, manifest: Manifest) -> bool:
    if is_inline(field):
        shape = (manifest.count, *(field.shape or ()))
        return (column.dtype, column.shape) == (np.dtype(field.dtype), shape)
    return bool(
        (column.dtype, column.shape) == (RANGE, (manifest.count,))
        and column["file"].max() < len(manifest.files)
        and not len(overrun_files(column, manifest.files))
        and (not field.dense or (column["length"] == field.nbytes).all())
    )


def overrun_files(ranges: Array, files: Sequence[File]) -> Array:
    """The file of each range that is not inside it."""
    room = np.array([file.size for file in files])[ranges["file"]] - ranges["length"]
    numbers: Array = ranges["file"][(ranges["offset"] < 0) | (ranges["offset"] > room)]
    return numbers
