"""`fmtbench.ImageFolder`."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from fmtbench.core import forks
from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import MODES
from fmtbench.dataset import opening
from fmtbench.dataset.base import Dataset, wrapped_indices
from fmtbench.dataset.wrapped import Facade
from fmtbench.images.encoded import one_by_one
from fmtbench.sources.options import SourceOptions
from fmtbench.transforms import batching
from fmtbench.transforms.lazy import pillow_of
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.pairs import call_on_pair, pairs_of

Item = tuple[Any, Any]


class ImageFolder(Facade, torch.utils.data.Dataset[Item]):
    """torchvision's ImageFolder, for a folder or for any dataset that `fmtbench.open` takes.

    An item is `(image, target)`. The transform runs as `fmtbench.fuse` makes it, and begins with a
    Pillow image. `print(dataset)` shows which steps are fused.

    Given the path of loose files, it has torchvision's pixels: no photograph is turned, and alpha
    is dropped. A dataset that was converted or opened has the pixels that fmtbench gave it.

    Args:
        root: A folder with a subfolder for each class, a converted dataset, a list file, or what
            `fmtbench.open` returned. Where there are no labels, every target is -1.
        transform: A function of a Pillow image, such as a `Compose`.
        target_transform: A function of the target.
        transforms: In place of those two, a function of `(image, target)` that returns both, as
            `tv_tensors`. The target is the sample's mask, or a dict of its `boxes`, `labels` and
            any `masks`, or else its label.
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
        transforms: Callable[[Any, Any], Item] | None = None,
        fuse: bool = True,
    ) -> None:
        if transforms is not None and (transform or target_transform):
            raise UsageError("Give transforms, or transform and target_transform, and not both.")
        alone = SourceOptions(ignore_annotations=transforms is None)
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
        self.transforms = transforms
        self._compiled: tuple[object, Fused] | None = None
        self.prepare()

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
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Several items in one read, unless a subclass has its own way to make one."""
        if type(self).__getitem__ is not ImageFolder.__getitem__ or not len(indices):
            return [self[index] for index in batching.samples(indices)]
        return self._read(indices)

    def _read(self, keys: Sequence[int]) -> list[Item]:
        indices = wrapped_indices(keys, len(self))
        with forks.openmp_guard():
            return self.items(indices, self.stored(indices))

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
        fuse = fuse and self.fuse
        values = columns if decoded else self.source.decode_lazily(indices, columns)
        if self.transforms is not None:
            on_both = self._fused(self.transforms) if fuse else self.transforms
            pairs = pairs_of(values, self.source.fields, self._image, self._targets_of(values))
            return [call_on_pair(on_both, *pair) for pair in batching.samples(pairs)]
        fused = self._fused(self.transform) if fuse and self.transform else None
        transform, items = fused or self.transform or (lambda image: image), []
        each = zip(one_by_one(values[self._image]), self._targets_of(values), strict=True)
        for pixels, target in batching.samples(each):
            image = transform(pillow_of(pixels, lazily=bool(fused and fused.takes_lazy_images)))
            items.append(
                (image, self.target_transform(target) if self.target_transform else target)
            )
        return items

    def _targets_of(self, values: Columns) -> list[Any]:
        labels = values.get("label", np.full(len(values[self._image]), -1))
        scalar = labels.ndim == 1 and labels.dtype != object
        return [*labels.tolist()] if scalar else [*map(torch.tensor, labels)]

    def _fused(self, transform: Callable[..., Any]) -> Fused:
        if self._compiled is None or self._compiled[0] is not transform:
            self._compiled = transform, Fused(transform)
        return self._compiled[1]

    def prepare(self) -> None:
        """Loads the kernels that its transform needs, which is best done before workers fork."""
        if self.fuse and (transform := self.transforms or self.transform):
            self._fused(transform)

    def __repr__(self) -> str:
        transform, steps = self.transforms or self.transform, "There is no transform."
        if transform is not None:
            steps = repr(self._fused(transform)) if self.fuse else "Every step runs unchanged."
        steps = steps.replace("\n", "\n  ")
        return f"ImageFolder of {len(self):,} images at {self.root}\n  {steps}"
