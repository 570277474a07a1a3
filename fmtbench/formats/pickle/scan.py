"""Pickled batches: CIFAR's dicts of columns, and lists of samples."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.formats import scanning
from fmtbench.formats.pickle import FORMAT
from fmtbench.formats.pickle.unpickle import load_foreign
from fmtbench.formats.scanning import Record, Refusal, Rows, Wanted
from fmtbench.formats.survey import ColumnBuilder, Piece, ScanResult, as_file


def _columns(batch: Any) -> tuple[dict[str, Any], int | None]:
    """With the count, if it is a list of samples. Columns of a dict may differ in length."""
    if isinstance(batch, np.ndarray):
        return {"image": batch}, None
    if isinstance(batch, list) and _is_pairs(batch):
        images = [*map(as_file, batch[0])]
        return {"image": images[::2], "image2": images[1::2], "label": batch[1]}, None
    if isinstance(batch, list) and _is_images_and_labels(batch):
        return dict(zip(("image", "label"), batch, strict=True)), None
    if isinstance(batch, list):
        columns = defaultdict[str, list[Any]](list)
        for name, value in (item for sample in batch for item in _record(sample).items()):
            columns[name].append(value)
        return columns, len(batch)
    if not isinstance(batch, dict):
        raise Refusal(f"it holds a {type(batch).__name__}, and no samples", "Leave it out.")
    found = {n: v for n, v in batch.items() if (isinstance(v, list) or np.ndim(v) > 0) and len(v)}
    if "data" in found:
        sizes = found.pop("image_sizes", [None] * len(found["data"]))
        found["data"] = [_planes(*each) for each in zip(found["data"], sizes, strict=True)]
    return found, None


def _is_pairs(batch: list[Any]) -> bool:
    """As face recognition's `lfw.bin`: image files two by two, and whether each two are alike."""
    if len(batch) != 2 or not _are_files(batch[0]) or not isinstance(batch[1], list | np.ndarray):
        return False
    return len(batch[0]) == 2 * len(batch[1])


def _are_files(values: Any) -> bool:
    return (
        isinstance(values, list)
        and len(values) > 1
        and all(isinstance(as_file(v), bytes) for v in values)
    )


def _is_images_and_labels(batch: list[Any]) -> bool:
    if len(batch) == 2 and _are_files(batch[0]) and isinstance(batch[1], list | np.ndarray):
        return len(batch[0]) == len(batch[1]) and not _are_files(batch[1])
    if len(batch) != 2 or not isinstance(batch[0], np.ndarray):
        return False
    return 0 < np.ndim(batch[1]) <= max(2, batch[0].ndim - 1) and (
        len(batch[0]) == len(batch[1]) and batch[0].shape != np.shape(batch[1])
    )


def _record(sample: Any) -> Record:
    if isinstance(sample, dict):
        return sample
    image, *rest = sample if isinstance(sample, list) and sample else [sample]
    names = [f"value{place}" for place in range(1, len(rest) + 1)]
    if rest:
        names[0] = (
            "values" if isinstance(rest[0], list | np.ndarray) and np.size(rest[0]) > 1 else "label"
        )
    return {"image": image} | dict(zip(names, rest, strict=True))


def _planes(row: Any, size: list[int] | None) -> Any:
    """CIFAR's `data` is three planes in one row, which are square unless it says otherwise."""
    if isinstance(row, list) and all(isinstance(n, int) and 0 <= n < 256 for n in row):
        row = np.array(row, np.uint8)
    if isinstance(row, np.ndarray) and (row.ndim, row.dtype) == (1, np.uint8):
        size = size or [math.isqrt(len(row) // 3)] * 2
        if len(row) and 3 * math.prod(size) == len(row):
            return row.reshape(3, *size)
    return row


class Scanner(scanning.Scanner):
    def files(self, path: Path) -> list[Path]:
        return [path, *filter(Path.is_file, map(path.with_name, FORMAT.metadata_files))]

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        data = path.read_bytes()
        batch = load_foreign(data)
        (columns, count), builders = _columns(batch), dict[str, ColumnBuilder]()
        others = batch.keys() - {*columns, "image_sizes"} if isinstance(batch, dict) else ()
        for name, column in columns.items():
            builders[name] = ColumnBuilder()
            for value in column:
                builders[name].add(value, Piece("", data, numbers[path], 0), parses=False)
        classes = {}
        for meta in self.files(path)[1:]:
            for key, names in load_foreign(meta.read_bytes()).items():
                if key.endswith("label_names"):
                    texts = (n.decode() if isinstance(n, bytes) else str(n) for n in names)
                    classes[key.replace("label_names", "labels")] = [*texts]
        found = {name: each.column() for name, each in builders.items()}
        return ScanResult(found, count, classes, strays=sorted(map(str, others)))

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        columns, _ = _columns(load_foreign(path.read_bytes()))
        return lambda rows: {name: [columns[name][row] for row in rows.tolist()] for name in wanted}
