"""A folder as torchvision holds it: a list of paths and targets, and a function that loads one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.sized import framed_pillow
from fmtbench.images.codec import Framing
from fmtbench.images.headers import size_in_file

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class NoSamplesError(SourceError, FileNotFoundError):
    """Code that was written for torchvision catches it as the second."""


def subfolders(root: Any) -> list[str]:
    with os.scandir(root) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir())


def files_by_class(
    root: Any,
    class_to_idx: dict[str, int],
    extensions: Sequence[str] | None,
    is_valid_file: Callable[[str], bool] | None,
    allow_empty: bool,
) -> list[tuple[str, int]]:
    """In torchvision's order: by class, then by folder, then by name."""
    if not class_to_idx:
        raise UsageError("class_to_idx cannot be None or empty.")
    if (extensions is None) == (is_valid_file is None):
        raise UsageError("Give one of extensions and is_valid_file, and not both.")
    endings = extensions if isinstance(extensions, str) else tuple(extensions or ())
    wanted = is_valid_file or (lambda path: path.lower().endswith(endings))
    samples, empty = list[tuple[str, int]](), []
    for name, target in sorted(class_to_idx.items()):
        walk = sorted(os.walk(os.path.join(os.path.expanduser(root), name), followlinks=True))
        paths = (os.path.join(folder, file) for folder, _, files in walk for file in sorted(files))
        own = [(path, target) for path in paths if wanted(path)]
        samples += own
        empty += [] if own else [name]
    if empty and not allow_empty:
        taken = f" Supported extensions are: {', '.join(np.ravel(endings))}." if endings else ""
        raise NoSamplesError(
            f"Found no valid file for the classes {', '.join(empty)}.{taken} Remove those folders "
            f"from {root}, or pass allow_empty=True."
        )
    return samples


class Samples(list[tuple[str, Any]]):
    """It knows the dataset that it lists, until it is changed."""

    source: Dataset | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, ([*self],), vars(self)


def _changing(name: str) -> Callable[..., Any]:
    def method(self: Samples, *arguments: Any, **named: Any) -> Any:
        self.source = None
        return getattr(list, name)(self, *arguments, **named)

    return method


for _name in (
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
    *("__delitem__", "__iadd__", "__imul__", "__setitem__"),
):
    setattr(Samples, _name, _changing(_name))


class Listed(Dataset):
    """It declares no fields, since the loader may give anything."""

    def __init__(
        self, root: Any, samples: Sequence[Any], load: Callable[[Any], Any], classes: Sequence[str]
    ) -> None:
        self.root, self.samples, self.load = root, samples, load
        self.fields, self.classes = {}, [*classes]

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def keys(self) -> Sequence[str]:
        root, paths = os.path.join(self.root, ""), (str(path) for path, _ in self.samples)
        return [p[len(root) :] if p.startswith(root) else os.path.relpath(p, root) for p in paths]

    @property
    def labels(self) -> Array:
        return np.array([target for _, target in self.samples])

    @property
    def fingerprint(self) -> str:
        return f"list of {len(self)}"

    def read(self, indices: Array) -> Columns:
        paths, targets = zip(*(self.samples[index] for index in indices.tolist()), strict=True)
        return {"image": objects([*map(self.load, paths)]), "label": objects(targets)}

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        if framings is None:
            return columns
        return columns | {"image": objects([*map(framed_pillow, columns["image"], framings)])}

    def sizes_at(self, indices: Array) -> Array:
        sizes = [size_in_file(self.samples[index][0], False) for index in indices.tolist()]
        return np.array(sizes, np.int64).reshape(-1, 2)
