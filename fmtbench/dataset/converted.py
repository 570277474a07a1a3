"""What `convert` wrote, on a disk or in a bucket."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fmtbench import formats
from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import DatasetError, UsageError
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import MANIFEST, damaged
from fmtbench.core.urls import Place
from fmtbench.dataset.base import Traits, no_labels
from fmtbench.dataset.stored import ContainerDataset
from fmtbench.formats.direct import DirectReader
from fmtbench.storage.stores import store_at


class ConvertedDataset(ContainerDataset):
    def __init__(
        self, place: Place, reader: str = "direct", options: Mapping[str, Any] = {}
    ) -> None:
        store = store_at(place)
        self.path, (manifest, self._index) = store.place, store.open_dataset()
        if manifest.format not in formats.EVERY_FORMAT:
            raise damaged(place / MANIFEST, f"it names an unknown format, {manifest.format!r}")
        self._describe(manifest, reader)
        container = formats.load(self.format)
        kind = DirectReader if self.reader == "direct" else container.reader
        unknown = options.keys() - {name for variant in kind.variants for name in variant}
        if unknown:
            raise UsageError(f"This {reader} reader has no option {min(unknown)!r}.")
        if self.reader == "direct":
            index = self._index.columns(manifest, list(self.fields))
            self._reader = DirectReader(store, manifest, index, container.layouts(self.fields))
        else:
            self._reader = container.reader(store, manifest, **options)

    @cached_property
    def traits(self) -> Traits:
        traits = super().traits
        if traits.block_bytes <= Traits.block_bytes:
            return traits
        # Few long blocks fit in a ring, but those of shuffled samples are each a mix already.
        least = Traits.least_blocks if self.manifest.settings.get("keep_order", True) else 12
        files = offsets_of([part.count for part in self.manifest.parts])
        return replace(traits, least_blocks=least, files=files)

    @cached_property
    def keys(self) -> Sequence[str]:
        return self._index.keys()

    @cached_property
    def labels(self) -> Array:
        if "label" not in self.fields or not is_inline(self.fields["label"]):
            raise no_labels(self)
        return self._index.columns(self.manifest, ["label"])["label"]

    def _undecodable(self, name: str, index: int, reason: str) -> DatasetError:
        return damaged(self.path, f"the {name} of {self.keys[index]!r} does not decode ({reason})")
