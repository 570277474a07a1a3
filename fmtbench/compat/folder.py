"""`fmtbench.ImageFolder` and `fmtbench.DatasetFolder`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fmtbench.compat import listing
from fmtbench.compat.items import FolderItems, Transform, has_pillows_pixels, loaded
from fmtbench.compat.items import Item as Item
from fmtbench.compat.listing import IMAGE_EXTENSIONS, Listed, NoSamplesError, Samples
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.urls import place_of
from fmtbench.dataset import opening
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.subset import Subset
from fmtbench.formats.discovery.find import identify
from fmtbench.sources.options import SourceOptions
from fmtbench.transforms.lazy import imread, reads_as_imread


class _TheirDatasetFolder:
    """torchvision's class takes its place, so that `isinstance` holds and its v2 wrapper works."""


class _TheirImageFolder(_TheirDatasetFolder):
    pass


if not TYPE_CHECKING:
    try:
        from torchvision.datasets import DatasetFolder as _TheirDatasetFolder
        from torchvision.datasets import ImageFolder as _TheirImageFolder
    except (ImportError, RuntimeError):  # It is absent, or was built for another torch.
        pass

Root = str | os.PathLike[str]


@dataclass
class _Apart:
    """`transform` and `target_transform` as one function."""

    transform: Transform | None
    target_transform: Transform | None

    def __call__(self, image: Any, target: Any) -> Item:
        image = image if self.transform is None else self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)


class DatasetFolder(FolderItems, _TheirDatasetFolder):
    """torchvision's DatasetFolder: files of any kind, in a subfolder for each class.

    Args:
        root: The folder.
        loader: Makes a sample of a path.
        extensions: The endings of the files to take, in lower case.
        transform: A function of a sample. It runs as `fmtbench.fuse` makes it.
        target_transform: A function of the target.
        is_valid_file: In place of `extensions`, says of each path whether to take it.
        allow_empty: Whether a class may have no files.
        fuse: False runs every step unchanged.
    """

    # A dataset, and the loader that gives its images. It is read until that or `samples` changes.
    _opened: tuple[Dataset, object] | None = None
    _listed: Listed | None = None

    def __init__(
        self,
        root: Root,
        loader: Callable[[str], Any],
        extensions: tuple[str, ...] | None = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        fuse: bool = True,
    ) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.loader, self.extensions, self.fuse = loader, extensions, fuse
        self.transform, self.target_transform = transform, target_transform
        self._list(is_valid_file, allow_empty)
        self.prepare()

    def _list(self, is_valid_file: Callable[[str], bool] | None, allow_empty: bool) -> None:
        classes, class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(
            self.root,
            class_to_idx=class_to_idx,
            extensions=self.extensions,
            is_valid_file=is_valid_file,
            allow_empty=allow_empty,
        )
        self.classes, self.class_to_idx = classes, class_to_idx
        self.targets = [sample[1] for sample in self.samples]

    def find_classes(self, directory: Root) -> tuple[list[str], dict[str, int]]:
        """The names of the classes, and the number of each. A subclass may choose others."""
        if not (classes := listing.subfolders(directory)):
            raise NoSamplesError(f"Couldn't find any class folder in {directory}.")
        return classes, {name: number for number, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Root,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, Any]]:
        """Each sample's path and target. A subclass may choose others."""
        return listing.files_by_class(
            directory, class_to_idx, extensions, is_valid_file, allow_empty
        )

    @property
    def source(self) -> Dataset:
        """The `fmtbench.Dataset` that is read."""
        if self._opened is not None and self.loader is self._opened[1]:
            samples, opened = vars(self).get("samples"), self._opened[0]
            if samples is None or getattr(samples, "source", None) is opened:
                return opened
        listed, load = self._listed, imread if reads_as_imread(self.loader) else self.loader
        if listed is None or listed.samples is not self.samples or listed.load != load:
            classes = getattr(self, "classes", ())
            listed = self._listed = Listed(self.root, self.samples, load, classes)
        return listed

    @source.setter
    def source(self, source: Dataset) -> None:
        self._opened = source, self.loader
        for name in ("samples", "imgs", "targets"):
            vars(self).pop(name, None)

    def _labels(self) -> list[Any]:
        source = self._opened[0] if self._opened else self.source
        labelled = "label" in source.fields or not source.fields
        return list(source.labels.tolist()) if labelled else [-1] * len(source)

    @cached_property
    def targets(self) -> list[Any]:
        """Each sample's class number."""
        return self._labels()

    @cached_property
    def samples(self) -> list[tuple[str, Any]]:
        """Each sample's path and target. Items follow any change to it."""
        assert self._opened is not None
        samples = Samples(zip(_paths(self.root, self._opened[0]), self._labels(), strict=True))
        samples.source = self._opened[0]
        return samples

    @property
    def transforms(self) -> Callable[[Any, Any], Item] | None:
        """One function of `(image, target)` that does all the transforming."""
        apart = _Apart(self.transform, self.target_transform)
        return self._on_pair or (None if apart == _Apart(None, None) else apart)

    @transforms.setter
    def transforms(self, transforms: Callable[[Any, Any], Item] | None) -> None:
        # Beside a `transform`, torchvision takes no notice of it.
        self._on_pair = transforms if self.transform is None else None

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [f"Dataset {type(self).__name__}", f"Number of datapoints: {len(self)}"]
        lines += [f"Root location: {self.root}", *self.extra_repr().splitlines()]
        return "\n    ".join(lines + self.steps().splitlines())


class ImageFolder(DatasetFolder, _TheirImageFolder):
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
        loader: Makes an image of a path, in place of Pillow. It needs a folder of loose files.
        is_valid_file: Says of each path whether to take it.
        allow_empty: Whether a class folder may have no images.
        transforms: In place of `transform` and `target_transform`, a function of
            `(image, target)` that returns both, as `tv_tensors`. The target is the sample's mask,
            or a dict of its `boxes`, `labels` and any `masks`, or else its label.
        fuse: False runs every step unchanged, for the very pixels that torchvision gives.

    Attributes:
        classes: The name of each class.
        class_to_idx: The number of each name.
    """

    def __init__(
        self,
        root: Root | Dataset,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        transforms: Callable[[Any, Any], Item] | None = None,
        fuse: bool = True,
    ) -> None:
        loader = None if reads_as_imread(loader) else loader
        if transforms is not None and (transform or target_transform or loader or is_valid_file):
            raise UsageError(
                "Give transforms, or transform and target_transform, and not both. It takes no "
                "loader or is_valid_file either."
            )
        root = os.path.expanduser(root) if isinstance(root, str) else root
        extensions = IMAGE_EXTENSIONS if is_valid_file is None else None
        overridden = any(
            getattr(type(self), name) is not getattr(DatasetFolder, name)
            for name in ("find_classes", "make_dataset")
        )
        if (loader or is_valid_file or overridden) and _is_loose_folder(root):
            assert not isinstance(root, Dataset)
            given = (transform, target_transform, is_valid_file, allow_empty)
            super().__init__(root, loader or imread, extensions, *given, fuse=fuse)
            return
        if loader or overridden:
            raise UsageError(
                f"A loader, find_classes and make_dataset need a folder of loose files, and {root} "
                "is none. Leave them out, or choose samples with fmtbench.subset."
            )
        source = root if isinstance(root, Dataset) else _open(root, transforms is None)
        self.root = getattr(root, "path", "") if isinstance(root, Dataset) else root
        self.loader, self.extensions = _ByPath(self.root, source), extensions
        FolderItems.__init__(
            self, source, transform, target_transform, transforms=transforms, fuse=fuse
        )
        self.classes = list(source.classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        if is_valid_file is not None:
            valid = [*map(is_valid_file, _paths(self.root, source))]
            self.source = Subset(source, np.flatnonzero(valid))
        elif has_pillows_pixels(source) and os.path.isdir(self.root):
            self._take_torchvisions_files(source, allow_empty)

    def _take_torchvisions_files(self, source: Dataset, allow_empty: bool) -> None:
        """Of class folders, it also takes the hidden ones, and it knows fewer types of file."""
        folders = listing.subfolders(self.root)
        if not (source.classes and {*source.classes} <= {*folders} and "label" in source.fields):
            return
        empty = len(np.unique(source.labels)) < len(source.classes)
        usual = all(key.lower().endswith(IMAGE_EXTENSIONS) for key in source.keys)
        if empty or not usual or folders != source.classes:
            try:
                self._list(None, allow_empty)
            except NoSamplesError:  # What torchvision cannot read at all stays as it was opened.
                if empty:
                    raise

    @cached_property
    def imgs(self) -> list[tuple[str, Any]]:
        """torchvision's other name for `samples`."""
        return self.samples


class _ByPath:
    """The `loader` of an opened dataset, whose paths need not be those of files."""

    def __init__(self, root: Any, source: Dataset) -> None:
        self._root, self._source = root, source

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(_paths(self._root, self._source))}

    def __call__(self, path: Any) -> Any:
        source = self._source
        loose = has_pillows_pixels(source) and os.path.isfile(path)
        if loose or (index := self._positions.get(str(path))) is None:
            return imread(path)
        indices = np.array([index])
        return next(loaded(source, indices, source.read(indices), False, lazily=True))[0]


def _paths(root: Any, source: Dataset) -> list[str]:
    return [os.path.join(str(root), key) for key in source.keys]


def _open(root: Root, alone: bool) -> Dataset:
    try:
        return opening.open_source(root, SourceOptions(ignore_annotations=alone))
    except SourceError as error:
        raise NoSamplesError(str(error)) from None


def _is_loose_folder(root: Root | Dataset) -> bool:
    if isinstance(root, Dataset) or "://" in str(root) or os.path.isfile(root):
        return False
    return not os.listdir(root) or not identify([place_of(root)], None).converted
