"""Datasets that were converted before, by fmtbench or another tool, measured where they are."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.bench.data.checksums import checksums_of
from fmtbench.bench.data.copies import Copy, Data, fallback_size
from fmtbench.bench.settings import RunSettings
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.dataset.stored import StoredDataset
from fmtbench.loading.loader import Loader


def refuse_conversion_options(settings: RunSettings, also: object = None) -> None:
    if settings.encodings or settings.limit or settings.pickle_protocol is not None or also:
        raise UsageError(
            f"{settings.source} is already converted, so --encoding, --limit, --pickle-protocol "
            "and the options for reading a source do not apply."
        )


def chosen_datasets(paths: list[Path], settings: RunSettings) -> dict[Path, Manifest]:
    refuse_conversion_options(settings, settings.source_options)
    found = {path: Manifest.read(path) for path in paths}
    found = {p: m for p, m in found.items() if m.format in (settings.formats or [m.format])}
    if not found:
        raise UsageError(f"{settings.source} holds none of: {', '.join(settings.formats)}.")
    kinds, contents = ({getattr(m, n) for m in found.values()} for n in ("format", "fingerprint"))
    if len(contents) > 1 or len(kinds) < len(found):
        raise UsageError(
            f"The datasets in {settings.source} are not the same samples in different formats, so "
            "they cannot be compared. Give one of them, or convert them together."
        )
    return found


def _reference(copy: Copy, folder: Path) -> StoredDataset:
    try:
        return copy.open(folder, "library", {})
    except UnsupportedError:  # Its framework is not installed.
        return copy.open(folder, "direct", {}, strictly=False)


def existing_data(folder: Path, copies: list[Copy], settings: RunSettings) -> Data:
    notes = ["The data was already converted, so there is no plain folder to compare with."]
    with _reference(copies[0], folder) as dataset:
        fields, checksums = dataset.fields, []
        size = settings.size or fallback_size(fields, notes)
        for batch in Loader(dataset, shuffle=False, size=size, world_size=1, device="cpu"):
            checksums.append(checksums_of(batch, fields))
    sample, expected = [batch[name][0] for name in fields], np.concatenate(checksums)
    is_image = next(iter(fields.values())).kind == "image"
    return Data(
        folder,
        [replace(copy, checksums=expected) for copy in copies],
        len(dataset),
        len(dataset),
        len(dataset.classes),
        sum(value.nbytes for value in sample),
        tuple((sample[0].permute(1, 2, 0) if is_image else sample[0]).shape),
        size=size,
        loader_size=size,
        notes=(*notes, *dataset.notes),
    )
