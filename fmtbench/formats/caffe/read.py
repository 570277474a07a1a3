"""Reads shards with py-lmdb, and parses each record."""

from typing import Any

import numpy as np

from fmtbench.core import forks
from fmtbench.core.columns import Array, Columns, objects
from fmtbench.formats.caffe import FORMAT, key_of, parse_datum
from fmtbench.formats.lmdb.read import Reader as LmdbReader


class Reader(LmdbReader):
    def read_part(self, handle: Any, rows: Array) -> Columns:
        with forks.postponed(), handle.begin() as transaction:
            records = [parse_datum(transaction.get(key_of(row))) for row in rows.tolist()]
        images = [record["data"] for record in records]
        planes = FORMAT.layouts(self.fields).get("image")
        columns = {"image": planes.applied(np.stack(images)) if planes else objects(images)}
        if "label" in self.fields:
            columns["label"] = np.array([r["label"] for r in records], self.fields["label"].dtype)
        return columns
