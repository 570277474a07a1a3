"""`fmtbench.ImageFolder`."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from fmtbench.compat.fusion import Fused
from fmtbench.core import buffers, forks
from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import MODES
from fmtbench.dataset import opening
from fmtbench.dataset.base import Dataset, wrapped_indices
from fmtbench.dataset.framing import framed_columns
from fmtbench.dataset.wrapped import Facade
from fmtbench.images.codec import Framing
from fmtbench.sources.options import SourceOptions

Item = tuple[Any, Any]


class StackedItems(list[Item]):
    """Items whose images are the rows of one tensor, which therefore need no stacking."""

    def __init__(self, items: list[Item], stacked: torch.Tensor) -> None:
        super().__init__(items)
        self._made, self._stacked = items, stacked

    @property
    def stacked(self) -> torch.Tensor | None:
        """None once someone has changed the list."""
        same = len(self) == len(self._made) and all(map(operator.is_, self, self._made))
        return self._stacked if same else None


class ImageFolder(Facade, torch.utils.data.Dataset[Item]):
    """torchvision's ImageFolder, for a folder or for any dataset that `fmtbench.open` takes.

    An item is `(image, target)`. The steps of torchvision that fmtbench knows are fused with
    decoding and with each other, and any other step is handed what it would be by torchvision,
    beginning with a Pillow image. `print(dataset)` shows which are which.

    Given the path of loose files, it has torchvision's pixels: no photograph is turned, and alpha
    is dropped. A dataset that was converted or opened has the pixels that fmtbench gave it.

    Args:
        root: A folder with a subfolder for each class, a converted dataset, a list file, or what
            `fmtbench.open` returned. Where there are no labels, every target is -1.
        transform: A function of a Pillow image, such as a `Compose`.
        target_transform: A function of the target.
        fuse: False runs every step unchanged, for the very pixels that torchvision gives.

    Attributes:
        classes: The name of each class.
        class_to_idx: The number of each name.
        source: The `fmtbench.Dataset` that is read.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Dataset,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        fuse: bool = True,
    ) -> None:
        alone = SourceOptions(ignore_annotations=True)
        self.source = root if isinstance(root, Dataset) else opening.open_source(root, alone)
        self.root = getattr(root, "path", "") if isinstance(root, Dataset) else root
        self.transform, self.target_transform, self.fuse = transform, target_transform, fuse
        images = [name for name, field in self.source.fields.items() if field.mode in MODES]
        if not images:
            raise UsageError(
                f"{self.source} holds no images for Pillow. Load it with fmtbench.Loader."
            )
        self._image = "image" if "image" in images else images[0]
        self.classes = list(self.source.classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self._memory = buffers.Pool()

    def over(self, source: Dataset) -> Self:
        other = super().over(source)
        for name in ("targets", "_samples"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def targets(self) -> list[Any]:
        """Each sample's class number."""
        labelled = "label" in self.source.fields
        return list(self.source.labels.tolist()) if labelled else [-1] * len(self)

    @cached_property
    def _samples(self) -> tuple[tuple[str, Any], ...]:
        paths = (os.path.join(str(self.root), key) for key in self.source.keys)
        return tuple(zip(paths, self.targets, strict=True))

    @property
    def samples(self) -> tuple[tuple[str, Any], ...]:
        """Each sample's path and target. To leave some out, use `fmtbench.subset`."""
        return self._samples

    imgs = samples

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Item:
        with buffers.lent_by(None):  # Slots are for whole batches.
            return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Several items in one read, unless a subclass has its own way to make one."""
        if type(self).__getitem__ is not ImageFolder.__getitem__ or not len(indices):
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, keys: Sequence[int]) -> list[Item]:
        indices = wrapped_indices(keys, len(self))
        with forks.openmp_guard():
            return self.items(indices, self.stored(indices))

    def items(self, indices: Array, columns: Columns, decoded: bool = False) -> list[Item]:
        """The items of samples that have been read.

        Args:
            indices: Their positions.
            columns: What `source.read` gave for them.
            decoded: Whether `source.decode` has been applied too.
        """
        values = columns

        def decode(framings: Sequence[Framing] | None) -> Array:
            nonlocal values
            if not decoded:
                values = self.source.decode(indices, columns, framings)
            elif framings is not None:
                values = framed_columns(columns, self.source.fields, framings)
            return values[self._image]

        images, stacked = Fused(self.transform, self.fuse)(decode, len(indices), self._memory)
        labels = values.get("label", np.full(len(indices), -1))
        scalar = labels.ndim == 1 and labels.dtype != object
        targets = labels.tolist() if scalar else [*map(torch.tensor, labels)]
        if self.target_transform is not None:
            targets = [*map(self.target_transform, targets)]
        items = [*zip(images, targets, strict=True)]
        return items if stacked is None else StackedItems(items, stacked)

    def __repr__(self) -> str:
        steps = str(Fused(self.transform, self.fuse)).replace("\n", "\n  ")
        return f"ImageFolder of {len(self):,} images at {self.root}\n  {steps}"
