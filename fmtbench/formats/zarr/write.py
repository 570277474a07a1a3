"""Writes a shard such that each value is one range of one file."""

from pathlib import Path

import numpy as np
import zarr
from zarr.storage import LocalStore

from fmtbench.core.columns import offsets_of, runs
from fmtbench.core.manifest import Part
from fmtbench.formats.arrays import Spool, SpooledWriter
from fmtbench.formats.zarr import shard_index

# The library pays for each chunk that it touches and reads it whole, so smaller chunks slow block
# reads and larger ones waste more of a random read.
CHUNK_BYTES = 128 << 10
# The library writes a file in one go, so this bounds its memory.
FILE_BYTES = 32 << 20


class Writer(SpooledWriter):
    def finish(self) -> None:
        part = f"{self.stem}.zarr"
        group = zarr.create_group(LocalStore(self.folder / part), zarr_format=3)
        for name, spool in self.spools.items():
            self._write_field(group, part, name, spool)
        self.parts.append(Part(part, self.count))

    def _write_field(self, group: zarr.Group, part: str, name: str, spool: Spool) -> None:
        lengths, row_shape = spool.lengths, spool.row_shape
        packed = offsets_of(lengths)
        chunk = max(1, min(CHUNK_BYTES // spool.row_bytes, int(packed[-1])))
        wanted = max(min(FILE_BYTES // spool.row_bytes, int(packed[-1])), int(lengths.max()), 1)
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
            shape=(max(1, int(starts[-1] + lengths[-1])), *row_shape),
            dtype=spool.dtype,
            chunks=(chunk, *row_shape),
            shards=(per_file, *row_shape),
            compressors=None,
            config={"write_empty_chunks": True},
        )
        for number, (first, last) in enumerate(runs(files, step=0)):
            # Values that are all empty still need a file for their ranges to lie in.
            rows = spool.read(packed[first], packed[last]) if packed[-1] else np.zeros(1, np.uint8)
            array[number * per_file : number * per_file + len(rows)] = rows
            file = "/".join([part, name, "c", str(number), *"0" * len(row_shape)])
            base = _first_byte(self.folder / file, per_file // chunk, -(-len(rows) // chunk))
            offsets = base + within[first:last] * spool.row_bytes
            self.place(name, file, offsets, lengths[first:last] * spool.row_bytes)
        if not self.fields[name].dense:
            spans = np.stack([starts, starts + lengths], axis=1)
            group.create_array(f"{name}.spans", data=spans, chunks=spans.shape, compressors=None)


def _first_byte(path: Path, slots: int, used: int) -> int:
    """Where the chunks of a Zarr shard begin, from the index at its end."""
    offsets, sizes = shard_index(path, slots)[:used].T
    if (np.diff(offsets) != sizes[:-1]).any():
        raise ValueError(f"zarr {zarr.__version__} did not write the chunks of {path} in order")
    return int(offsets[0])
