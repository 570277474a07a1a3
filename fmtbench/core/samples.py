"""Names for the values of other people's samples."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def named(item: Any) -> dict[str, Any]:
    """A dict keeps its names. A tuple is `image`, `label`, `value2` and so on; all else `image`."""
    if isinstance(item, Mapping):
        return dict(item)
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    values = item if isinstance(item, tuple | list) else (item,)
    names = ["image", "label", *(f"value{number}" for number in range(2, len(values)))]
    return dict(zip(names, values, strict=False))


def is_map_style(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, str | bytes | IterableDataset)


def classes_of(dataset: Any) -> list[str]:
    """Some datasets keep a count in `classes`, or None."""
    from torch.utils.data import Subset

    classes = getattr(dataset, "classes", None)
    if classes is None and isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    if classes is None and (columns := class_columns(dataset)):
        classes = columns.get("label", next(iter(columns.values())) if len(columns) == 1 else None)
    return [str(name) for name in classes] if isinstance(classes, Iterable) else []


def keys_of(dataset: Any) -> Iterable[str]:
    """Its own `keys`, or the paths in torchvision's folder, or else the samples' positions."""
    from torch.utils.data import Subset

    keys = getattr(dataset, "keys", None)
    if isinstance(keys, Sequence) and len(keys) == len(dataset):
        return map(str, keys)
    if isinstance(dataset, Subset):
        return map([*keys_of(dataset.dataset)].__getitem__, dataset.indices)
    if is_torchvision_folder(dataset) and len(dataset.samples) == len(dataset):
        root = os.path.join(dataset.root, "")
        return (str(sample[0]).removeprefix(root) for sample in dataset.samples)
    return map(str, range(len(dataset)))


def is_torchvision_folder(dataset: Any) -> bool:
    folders = sys.modules.get("torchvision.datasets.folder")
    return folders is not None and isinstance(dataset, folders.DatasetFolder)


def acts_as(dataset: Any, kind: type) -> bool:
    """Whether it makes its items as that class does."""
    methods = ("__getitem__", "__getitems__", "__len__")
    return all(getattr(type(dataset), n, None) is getattr(kind, n, None) for n in methods)


def states_classes(dataset: Any) -> bool:
    """Whether it names them itself. Those that were only worked out give way to the user's."""
    return getattr(dataset, "classes", None) is not None


def features_of(dataset: Any, kind: str) -> dict[str, Any]:
    """The columns of a Hugging Face dataset that have a kind of feature, such as "Image"."""
    features = getattr(dataset, "features", None)
    each = features.items() if isinstance(features, Mapping) else ()
    return {name: feature for name, feature in each if type(feature).__name__ == kind}


def class_columns(dataset: Any) -> dict[str, list[str]]:
    """The names of the classes in each column of a Hugging Face dataset that has some."""
    return {name: feature.names for name, feature in features_of(dataset, "ClassLabel").items()}


def label_is_mask(sample: Mapping[str, Any]) -> bool:
    """A segmentation dataset gives (image, mask), and the second of a tuple is named `label`."""
    sides = [_sides(sample.get(name)) for name in ("image", "label")]
    return len(sides[1]) >= 2 and sides[1][-2:] in (sides[0][-2:], sides[0][:2])


def _sides(value: Any) -> tuple[int, ...]:
    if hasattr(value, "getbands"):
        return value.height, value.width
    return tuple(getattr(value, "shape", ()))


def is_builtin(part: object) -> bool:
    """Whether an object runs fmtbench's code alone: no subclass, and no function in its keeping."""
    ours = type(part).__module__.startswith("fmtbench.")
    return ours and not any(map(callable, vars(part).values()))
