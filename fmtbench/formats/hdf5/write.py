"""Writes a shard once the length of each dataset is known."""

import h5py

from fmtbench.core.columns import offsets_of
from fmtbench.core.manifest import Part
from fmtbench.formats.arrays import SpooledWriter
from fmtbench.formats.hdf5 import dataset_name


class Writer(SpooledWriter):
    def finish(self) -> None:
        file_name = f"{self.stem}.h5"
        # Through a Python file, a full disk is an OSError. HDF5's own driver may crash on one.
        with open(self.folder / file_name, "w+b") as stream, h5py.File(stream, "w") as file:
            for name, spool in self.spools.items():
                stored, offsets = dataset_name(name, self.fields), offsets_of(spool.lengths)
                dataset = file.create_dataset(stored, (offsets[-1], *spool.row_shape), spool.dtype)
                for rows, slab in spool.slabs():
                    dataset[rows] = slab
                if not self.fields[name].dense:
                    file[f"{stored}.offsets"] = offsets
                # One that holds only empty values takes no room, and so has no offset.
                starts = (dataset.id.get_offset() or 0) + offsets[:-1] * spool.row_bytes
                self.place(name, file_name, starts, spool.lengths * spool.row_bytes)
        self.parts.append(Part(file_name, self.count))
