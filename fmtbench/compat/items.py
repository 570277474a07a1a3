"""Making torchvision's items, `(image, target)`, of a dataset's samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import UnidentifiedImageError

from fmtbench.core import forks
from fmtbench.core.columns import Array, Columns, take
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.schema import MODES, PILLOW
from fmtbench.dataset.base import Dataset, wrapped_indices
from fmtbench.dataset.sized import framings_of
from fmtbench.dataset.wrapped import Facade
from fmtbench.images.encoded import one_by_one
from fmtbench.transforms import batching
from fmtbench.transforms.lazy import LazyImage, image_of, pillow_of
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.pairs import call_on_pair, pairs_of

Item = tuple[Any, Any]
Transform = Callable[[Any], Any]


class UnreadableImageError(SourceError, UnidentifiedImageError):
    """Code that was written for torchvision catches it as one of Pillow's."""


class FolderItems(Facade, torch.utils.data.Dataset[Item]):
    """All of `ImageFolder` that a loader needs. Unlike that, it does not import torchvision.

    A source with no fields gives whatever its loader makes of a file.
    """

    transform: Transform | None = None
    target_transform: Transform | None = None
    fuse = True
    # The function of `(image, target)`, where there is one.
    _on_pair: Callable[[Any, Any], Item] | None = None
    _compiled: tuple[object, Fused] | None = None

    def __init__(
        self,
        source: Dataset,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        transforms: Callable[[Any, Any], Item] | None = None,
        fuse: bool = True,
    ) -> None:
        self.source, self.fuse, self._on_pair = source, fuse, transforms
        self.transform, self.target_transform = transform, target_transform
        image_field(source)
        self.prepare()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Item:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Several items in one read, unless a subclass or a loader has its own way to make one."""
        own = type(self).__getitem__ is not FolderItems.__getitem__
        if own or not len(indices) or not self.source.fields:
            return [self[index] for index in batching.samples(indices)]
        return self._read(indices)

    def _read(self, keys: Sequence[int]) -> list[Item]:
        indices = wrapped_indices(keys, len(self.source))
        with forks.openmp_guard():
            columns = self.stored(indices)
            if framings := framings_of(keys):
                return self.items(indices, self.source.decode(indices, columns, framings), True)
            return self.items(indices, columns)

    def items(
        self, indices: Array, columns: Columns, decoded: bool = False, fuse: bool = True
    ) -> list[Item]:
        """The items of samples that have been read.

        Args:
            indices: Their positions.
            columns: What `source.read` gave for them.
            decoded: Whether `source.decode` has been applied too.
            fuse: False runs every step unchanged, whatever the attribute says.
        """
        fuse, source = fuse and self.fuse, self.source
        if self._on_pair is not None:
            values = columns if decoded else source.decode_lazily(indices, columns)
            on_both = self._fused(self._on_pair) if fuse else self._on_pair
            pairs = pairs_of(values, source.fields, image_field(source), targets_of(source, values))
            return [call_on_pair(on_both, *pair) for pair in batching.samples(pairs)]
        fused = self._fused(self.transform) if fuse and self.transform is not None else None
        transform, lazily = fused or self.transform, bool(fused and fused.takes_lazy_images)
        items = []
        for image, target in batching.samples(loaded(source, indices, columns, decoded, lazily)):
            image = image if transform is None else transform(image)
            changed = target if self.target_transform is None else self.target_transform(target)
            items.append((image, changed))
        return items

    def _fused(self, transform: Callable[..., Any]) -> Fused:
        if self._compiled is None or self._compiled[0] is not transform:
            self._compiled = transform, Fused(transform)
        return self._compiled[1]

    def prepare(self) -> None:
        """Loads the kernels that its transform needs, which is best done before workers fork."""
        if self.fuse and (transform := self._on_pair or self.transform):
            self._fused(transform)

    def steps(self) -> str:
        """Which of them are fused."""
        if (transform := self._on_pair or self.transform) is None:
            return "There is no transform."
        return repr(self._fused(transform)) if self.fuse else "Every step runs unchanged."


def image_field(source: Dataset) -> str:
    images = [name for name, field in source.fields.items() if field.mode in MODES]
    if source.fields and not images:
        raise UsageError(f"{source} holds no images for Pillow. Load it with fmtbench.Loader.")
    return "image" if "image" in images or not images else images[0]


def has_pillows_pixels(source: Dataset) -> bool:
    """Whether it is of loose files, which are read as torchvision reads them."""
    return bool(source.fields) and source.fields[image_field(source)].rule == PILLOW


def targets_of(source: Dataset, values: Columns) -> list[Any]:
    labels = values.get("label", np.full(len(values[image_field(source)]), -1))
    scalar = labels.ndim == 1 and labels.dtype != object
    return [*labels.tolist()] if scalar or not source.fields else [*map(torch.tensor, labels)]


def loaded(
    source: Dataset, indices: Array, columns: Columns, decoded: bool, lazily: bool
) -> Iterator[Item]:
    """Each sample as it is before the transforms."""
    name = image_field(source)
    images: Iterator[Any]
    if not source.fields:
        images = iter(columns[name])
    elif has_pillows_pixels(source) and not decoded:
        images = (_opened(source, indices, columns, name, row) for row in range(len(indices)))
    else:
        columns = columns if decoded else source.decode_lazily(indices, columns)
        images = (pillow_of(pixels, lazily) for pixels in one_by_one(columns[name]))
    for image, target in zip(images, targets_of(source, columns), strict=True):
        yield image.real() if type(image) is LazyImage and not lazily else image, target


def _opened(source: Dataset, indices: Array, columns: Columns, name: str, row: int) -> Any:
    """By Pillow's rules and settings. What it refuses goes to the source, which names the file."""
    try:
        return image_of(bytes(columns[name][row]))
    except OSError:
        try:
            values = source.decode(indices[[row]], take(columns, np.array([row])))
        except SourceError as error:
            raise UnreadableImageError(str(error)) from error
    return pillow_of(values[name][0], lazily=False)
