"""A whole dataset, decoded, for a loader that preloads it and then transforms each batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fmtbench.core.columns import Array, Columns, objects, offsets_of, take
from fmtbench.core.resources import spare_memory
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset
from fmtbench.images.codec import Framing
from fmtbench.loading.collate import unshared
from fmtbench.loading.job import Maker, Request
from fmtbench.loading.preload import require_room
from fmtbench.transforms.batching import Batching


@dataclass
class Decoding(Maker):
    """Its batches are their indices and their decoded columns."""

    dataset: Dataset
    resize: Resize | None
    by_sample = borrows = False

    def batch(self, request: Request, batching: Batching) -> tuple[Array, Columns]:
        indices, framings = request.indices, self.framings(len(request.indices))
        return indices, self.dataset.decode(indices, request.columns, framings)

    def start_worker(self, number: int, count: int, seed: int) -> None:
        pass


class InMemory(Dataset):
    """Its images of uint8 lie end to end in `images`, of which a device can keep a copy."""

    def __init__(self, source: Dataset, pieces: Iterable[tuple[Array, Columns]]) -> None:
        self._source, self.fields, self.classes = source, source.fields, source.classes
        columns: Columns = {}
        for indices, piece in pieces:
            if not columns:
                size = sum(getattr(v, "nbytes", 0) for column in piece.values() for v in column)
                # It is there twice while it is being packed.
                require_room(2 * size * len(source) // len(indices), spare_memory(), "memory")
            for name, column in piece.items():
                dense = column.dtype != object and name not in self._image_names
                like = (column.shape[1:], column.dtype) if dense else ((), np.dtype(object))
                if name not in columns:
                    columns[name] = np.empty((len(source), *like[0]), like[1])
                if (columns[name].shape[1:], columns[name].dtype) != like:
                    columns[name], dense = objects([*columns[name]]), False
                columns[name][indices] = column if dense else unshared(objects([*column]))
        self._shapes = {name: [v.shape for v in columns[name]] for name in self._image_names}
        every = [image for name in self._shapes for image in columns.pop(name)]
        self._starts = offsets_of([image.nbytes for image in every])
        self.images = np.concatenate([np.empty(0, np.uint8), *every], None)
        self._others = columns

    @property
    def _image_names(self) -> list[str]:
        fields = self.fields.items()
        return [name for name, f in fields if f.kind == "image" and f.dtype == "uint8"]

    @property
    def keys(self) -> Sequence[str]:
        return self._source.keys

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    @property
    def labels(self) -> Array:
        return self._source.labels

    @property
    def builtin(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._source)

    def require_movable(self) -> None:
        self._source.require_movable()

    def borrow(self, indices: Array) -> Columns:
        columns = {name: unshared(each) for name, each in take(self._others, indices).items()}
        for number, (name, shapes) in enumerate(self._shapes.items()):
            starts = self._starts[indices + number * len(self)].tolist()
            each = zip(indices.tolist(), starts, strict=True)
            columns[name] = objects(
                [np.ndarray(shapes[i], "u1", self.images, at) for i, at in each]
            )
        return {name: columns[name] for name in self.fields or columns}

    def read(self, indices: Array) -> Columns:
        columns = self.borrow(indices)
        return columns | {name: unshared(columns[name]) for name in self._shapes}

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return columns
