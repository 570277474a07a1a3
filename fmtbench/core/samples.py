"""Names for the values of other people's samples."""

from collections.abc import Mapping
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
