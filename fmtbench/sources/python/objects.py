"""Any map-style Python dataset of arrays, numbers and text, as a source."""

import contextlib
import copy
import hashlib
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from fmtbench.core.columns import Array, spread
from fmtbench.core.errors import Error, SourceError, UsageError, blame_machine
from fmtbench.core.listed import pack, unpack
from fmtbench.core.origins import origins_of
from fmtbench.core.samples import (
    class_columns,
    classes_of,
    is_map_style,
    keys_of,
    label_is_mask,
    named,
)
from fmtbench.core.schema import BANDS, LOSSLESS, MODES, listed_field
from fmtbench.core.strings import Strings
from fmtbench.images.codec import encode, open_image, png_of
from fmtbench.images.headers import stored_size
from fmtbench.images.masks import pillow_ids
from fmtbench.images.orientation import undoing, upright
from fmtbench.sources.python.encoded import file_of, undecoded
from fmtbench.sources.python.values import (
    are_boxes,
    array_of,
    holds_ids,
    kind_of,
    pixels_of,
    turn_of,
)
from fmtbench.sources.roles import names_a_mask
from fmtbench.sources.samples.base import Source, image_name
from fmtbench.sources.samples.boxes import UNSTATED, Boxes
from fmtbench.sources.samples.headings import Headings, headings_of, require_alike
from fmtbench.sources.samples.labels import positions

_PEEKED = 16


class ObjectSource(Source):
    thread_safe = False
    # The number that each of the dataset's own classes gets, where that is another.
    _numbers: Array | None = None

    def __init__(self, dataset: Any, finds_targets: bool = True) -> None:
        self.name = f"the {type(dataset).__name__}"
        if not is_map_style(dataset):
            raise UsageError(f"Cannot convert {self.name}. Give a path, or a map-style dataset.")
        if not len(dataset):
            raise SourceError(f"There are no samples in {self.name}.")
        self._dataset, self._indices = undecoded(dataset), np.arange(len(dataset))
        self.keys, self.headings = Strings.of(keys_of(dataset)), headings_of(dataset)
        self.origins = origins_of(dataset)
        self.classes = classes_of(dataset)
        self.left_out = Counter()
        first, declared = self._item(0), getattr(dataset, "fields", None)
        files = {name: data for name, value in first.items() if (data := file_of(value))}
        self._files = {*files}
        first |= {name: self._opened(name, 0, data) for name, data in files.items()}
        self.notes = [
            f"The names of the classes in the column {name!r} are not kept, since a dataset has "
            "one list of classes."
            for name, names in class_columns(dataset).items()
            if names != self.classes
        ]
        kinds = (
            {n: getattr(f, "kind", None) for n, f in declared.items()}
            if isinstance(declared, dict)
            else {}
        )
        self.kinds = {
            name: kinds.get(name) or kind_of(name, value) for name, value in first.items()
        }
        self._find_targets(first, [name for name in first if finds_targets and not kinds.get(name)])
        if label_is_mask(first) and self.kinds["image"] == "image" and np.ndim(first["label"]) == 2:
            self.kinds["label"] = "mask"
        self.bands = frozenset(n for n in kinds if getattr(declared[n], "mode", None) == BANDS)  # type: ignore[index]
        plain = (n for n, kind in self.kinds.items() if kind == "image" and n not in self.bands)
        images = (pixels_of(first[name]) for name in plain)
        # A Pillow image could be a gray one among colour ones, and an array was made as it is.
        if not any(isinstance(value, Image.Image) for value in first.values()):
            layouts = {(image.dtype.name, image.shape[2]) for image in images}
            for mode in (mode for mode in MODES if {MODES[mode]} == layouts):
                self.modes = dict.fromkeys(self.kinds, (mode, LOSSLESS))

    def _find_targets(self, first: dict[str, Any], names: list[str]) -> None:
        """Among the values whose kinds the dataset does not state."""
        main = image_name({n: kind for n, kind in self.kinds.items() if not names_a_mask(n)})
        image = first[main] if self.kinds.get(main) == "image" else None
        self.kinds |= {n: "mask" for n in names if names_a_mask(n) and holds_ids(first[n], image)}
        self._has_boxes = "boxes" in names and image is not None and are_boxes(first["boxes"])
        if self._has_boxes:
            paired = "labels" in names and np.shape(first["labels"]) == (len(first["boxes"]),)
            self.kinds |= {"boxes": "boxes"} | ({"labels": "labels"} if paired else {})

    @property
    def forkable(self) -> bool:
        return bool(getattr(self._dataset, "forkable", True))

    def number_by(self, classes: list[str]) -> None:
        same = self.classes == classes[: len(self.classes)]
        self._numbers = None if same else positions(self.classes, classes)
        self.classes = classes

    def match_columns(self, headings: Headings) -> None:
        require_alike(self.headings, headings, self.name)

    def _renumbered(self, sample: dict[str, Any]) -> dict[str, Any]:
        for name in (name for name, kind in self.kinds.items() if kind == "labels"):
            if self._numbers is not None:
                labels = unpack(sample[name], listed_field(name, "labels"))
                sample = sample | {name: self._numbers[labels]}
        if self._numbers is None or ("label" not in sample and "labels" in self.kinds.values()):
            return sample
        if "label" not in sample:
            raise UsageError(
                f"{self.name} numbers its classes otherwise, and has no `label` to renumber. "
                "Give it the same classes, in the same order."
            )
        label = np.asarray(sample["label"])
        if label.ndim or not 0 <= label < len(self._numbers):
            raise SourceError(f"{self.name} has the label {label}, which is none of its classes.")
        number = self._numbers[int(label)]
        if (stored := number.astype(label.dtype)) != number:
            raise UsageError(
                f"The labels of {self.name} are {label.dtype}, which cannot hold the class "
                f"{number}. Convert everything again, with labels of int64."
            )
        return sample | {"label": stored}

    def _item(self, index: int) -> dict[str, Any]:
        try:
            return named(self._dataset[int(self._indices[index])])
        except Error:
            raise
        except Exception as error:
            blame_machine(error, f"read sample {self._indices[index]} of {self.name}")
            raise SourceError(
                f"Cannot read sample {self._indices[index]} of {self.name}: "
                f"{type(error).__name__}: {error}."
            ) from error

    def in_files(self, name: str) -> bool:
        return name in self._files

    def sample(self, index: int) -> dict[str, Any]:
        sample = self._values(index, self._files, keeps_turn=True)
        return sample | self._placed(index, sample) if self._has_boxes else sample

    def _placed(self, index: int, sample: dict[str, Any]) -> dict[str, Any]:
        corners, where = sample["boxes"].reshape(-1, 4), self.where("image", index)
        labels = (
            sample["labels"] if self.kinds.get("labels") == "labels" else np.zeros(len(corners))
        )
        try:
            if len(labels) != len(corners):
                raise ValueError("it has unequal numbers of boxes and labels")
            boxes = Boxes(np.array([0, len(corners)]), corners, labels, np.array([UNSTATED]))
            size = stored_size(sample[image_name(self.kinds)])
            return {"boxes": boxes.placed(0, size, self.drawn_on, where)[0]}
        except (OSError, ValueError) as error:
            raise SourceError(f"{where} does not suit its boxes: {error}.") from error

    def arrays(self, index: int) -> dict[str, Any]:
        return self._values(index, ())

    def _values(
        self, index: int, files: Collection[str], keeps_turn: bool = False
    ) -> dict[str, Any]:
        item = self._item(index)
        if item.keys() != self.kinds.keys():
            raise SourceError(f"{self.where('fields', index)} are {[*item]}, not {[*self.kinds]}.")
        if keeps_turn and {"mask", "boxes"} & {*self.kinds.values()}:
            # Only a file can tell the rule for masks and boxes how its pixels were stored.
            files = {*files, *(name for name, value in item.items() if turn_of(value) != 1)}
        values = {
            n: (self._file if n in files else self._value)(n, index, item[n]) for n in self.kinds
        }
        return self._renumbered(values)

    def _file(self, name: str, index: int, value: Any) -> bytes:
        """One that the dataset has decoded, unlike its first, loses nothing."""
        if data := value if isinstance(value, bytes) else file_of(value):
            return data
        array = self._value(name, index, value)
        if (turn := turn_of(value)) != 1 and array.dtype in ("uint8", "uint16"):
            return png_of(upright(array, undoing(turn)), turn)
        return encode(array, "png" if array.dtype in ("uint8", "uint16") else "raw")

    def _opened(self, name: str, index: int, data: bytes) -> Image.Image:
        try:
            return open_image(data)
        except (OSError, ValueError) as error:
            raise SourceError(f"{self.where(name, index)} is not an image: {error}.") from error

    def _value(self, name: str, index: int, value: Any) -> Any:
        if isinstance(value, bytes | dict) and (data := file_of(value)):
            value = self._opened(name, index, data)
        try:
            if self.kinds[name] == "text":
                return str.encode(value)
            if self.kinds[name] == "texts":
                return pack(value, listed_field(name, "texts"))
            if name in self.bands:
                return np.moveaxis(array_of(value), 0, 2)
            if self.kinds[name] == "image":
                return pixels_of(value)
            is_mask = self.kinds[name] == "mask" and isinstance(value, Image.Image)
            array = pillow_ids(value) if is_mask else array_of(value)
            if array.dtype.kind not in "biuf":
                raise TypeError(f"it is a {type(value).__name__}")
            return array
        except (TypeError, ValueError, OSError) as error:
            stored = "text" if self.kinds[name] == "text" else "numbers"
            raise SourceError(
                f"{self.where(name, index)} cannot be stored as {stored}: {error}."
            ) from error

    @cached_property
    def _some(self) -> list[dict[str, Any]]:
        """Each may be dear to make, so all fields share one look at a few."""
        samples = []
        for index in spread(len(self), _PEEKED).tolist():
            with contextlib.suppress(Error):
                samples.append(self.arrays(index))
        return samples or [self.arrays(0)]

    def peek(self, name: str, indices: Array) -> list[tuple[tuple[int, ...], str]]:
        return [(sample[name].shape, sample[name].dtype.name) for sample in self._some]

    def where(self, name: str, index: int) -> str:
        return f"The {name} of sample {self._indices[index]} of {self.name}"

    def take(self, indices: Array) -> Self:
        taken = copy.copy(self)
        taken._indices, taken.keys = self._indices[indices], self.keys.take(indices)
        taken.origins = self.origins.take(indices)
        return taken

    def stamp(self) -> str:
        digest = hashlib.sha256(self.keys.text + getattr(self._dataset, "fingerprint", "").encode())
        for sample in self._some:
            for value in sample.values():
                digest.update(value if isinstance(value, bytes) else value.tobytes())
        return digest.hexdigest()
