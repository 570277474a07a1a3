"""Zarr 3: a group for each shard, with an uncompressed, sharded array for each field."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from fmtbench.core.columns import Array, Columns, objects, offsets_of, runs
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Part
from fmtbench.formats.base import Format, LibraryReader
from fmtbench.formats.spool import Spool, SpooledWriter

# The library pays for each chunk that it touches and reads it whole, so smaller chunks slow block
# reads and larger ones waste more of a random read.
CHUNK_BYTES = 128 << 10
# The library writes a file in one go, so this bounds its memory.
FILE_BYTES = 32 << 20


class ZarrWriter(SpooledWriter):
    def finish(self) -> None:
        part = f"{self.stem}.zarr"
        group = zarr.create_group(LocalStore(self.folder / part), zarr_format=3)
        for name, spool in self.spools.items():
            self._write_field(group, part, name, spool)
        self.written.parts.append(Part(part, self.count))

    def _write_field(self, group: zarr.Group, part: str, name: str, spool: Spool) -> None:
        lengths, row_shape = spool.lengths, spool.row_shape
        packed = offsets_of(lengths)
        chunk = max(1, min(CHUNK_BYTES // spool.row_bytes, int(packed[-1])))
        wanted = max(min(FILE_BYTES // spool.row_bytes, int(packed[-1])), int(lengths.max()))
        per_file = -(-wanted // chunk) * chunk
        # A sample that would straddle two files starts the next, so that each is one range.
        firsts = [0]
        while firsts[-1] < self.count:
            firsts.append(int(np.searchsorted(packed, packed[firsts[-1]] + per_file, "right")) - 1)
        files = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        within = packed[:-1] - packed[firsts][files]
        starts = files * per_file + within

        array = group.create_array(
            name,
            shape=(int(starts[-1] + lengths[-1]), *row_shape),
            dtype=spool.dtype,
            chunks=(chunk, *row_shape),
            shards=(per_file, *row_shape),
            compressors=None,
            config={"write_empty_chunks": True},
        )
        for number, (first, last) in enumerate(runs(files, step=0)):
            rows = spool.read(packed[first], packed[last])
            array[number * per_file : number * per_file + len(rows)] = rows
            file = "/".join([part, name, "c", str(number), *"0" * len(row_shape)])
            base = _first_byte(self.folder / file, per_file // chunk, -(-len(rows) // chunk))
            offsets = base + within[first:last] * spool.row_bytes
            self.written.place(name, file, offsets, lengths[first:last] * spool.row_bytes)
        if not self.fields[name].dense:
            spans = np.stack([starts, starts + lengths], axis=1)
            group.create_array(f"{name}.spans", data=spans, chunks=spans.shape, compressors=None)


def _first_byte(path: Path, slots: int, used: int) -> int:
    """Where the chunks of a Zarr shard begin, from the index at its end."""
    with open(path, "rb") as file:
        file.seek(-(16 * slots + 4), os.SEEK_END)
        offsets, sizes = np.frombuffer(file.read(16 * used), "<i8").reshape(used, 2).T
    if (np.diff(offsets) != sizes[:-1]).any():
        raise ValueError(f"zarr {zarr.__version__} did not write the chunks of {path} in order")
    return int(offsets[0])


class ZarrReader(LibraryReader[dict[str, Any]]):
    needs_paths = False

    def open(self, part: str) -> dict[str, Any]:
        def array(name: str) -> Any:
            store = self.store.zarr_store()
            return zarr.open_array(store, path=f"{part}/{name}", mode="r", zarr_format=3)

        arrays = {}
        for name, field in self.fields.items():
            arrays[name] = array(name)[:] if is_inline(field) else array(name)
            if not field.dense:
                arrays[f"{name}.spans"] = array(f"{name}.spans")[:]
        return arrays

    def read_part(self, handle: dict[str, Any], rows: Array) -> Columns:
        # Each call to the library is dear, so there is one for all rows, or for each run of them.
        columns = {}
        for name, field in self.fields.items():
            array = handle[name]
            if is_inline(field):
                columns[name] = array[rows]
            elif field.dense and (np.diff(rows) == 1).all():
                columns[name] = array[int(rows[0]) : int(rows[-1]) + 1]
            elif field.dense:
                columns[name] = array.oindex[rows]
            else:
                values = []
                for first, last in runs(rows):
                    spans = handle[f"{name}.spans"][rows[first:last]]
                    flat = array[int(spans[0, 0]) : int(spans[-1, 1])]
                    values += [flat[start:stop].tobytes() for start, stop in spans - spans[0, 0]]
                columns[name] = objects(values)
        return columns


FORMAT = Format(ZarrWriter, ZarrReader)
