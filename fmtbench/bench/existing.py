"""Datasets that were converted before, measured where they are."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.bench.check import checksums_of
from fmtbench.bench.settings import FALLBACK_SIZE, RunSettings
from fmtbench.bench.subjects import Data, Subject
from fmtbench.core.errors import UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Resize
from fmtbench.dataset.stored import ConvertedDataset
from fmtbench.formats import FORMATS
from fmtbench.loading.loader import Loader


def stored_subject(path: Path, folder: str) -> Subject:
    """With no checksums yet."""
    manifest = Manifest.read(path)
    encoding = next(iter(manifest.fields.values())).encoding
    sample_bytes = manifest.payload / manifest.count
    return Subject(manifest.format, encoding, folder, np.empty(0), manifest.size, sample_bytes)


def chosen_datasets(paths: list[Path], settings: RunSettings) -> list[Path]:
    if settings.encodings or settings.limit or settings.source_options:
        raise UsageError(
            f"{settings.source} is already converted, so --encoding, --limit and the options for "
            "reading a source do not apply."
        )
    datasets = {path: ConvertedDataset(path, "direct", {}) for path in paths}
    datasets = {p: d for p, d in datasets.items() if d.format in (settings.formats or FORMATS)}
    if not datasets:
        raise UsageError(f"{settings.source} holds none of: {', '.join(settings.formats)}.")
    kinds = {dataset.format for dataset in datasets.values()}
    if len({dataset.fingerprint for dataset in datasets.values()}) > 1 or len(kinds) < len(
        datasets
    ):
        raise UsageError(
            f"The datasets in {settings.source} are not the same samples in different formats, so "
            "they cannot be compared. Give one of them, or convert them together."
        )
    return [*datasets]


def existing_data(paths: list[Path], settings: RunSettings) -> Data:
    notes = ["The data was already converted, so there is no plain folder to compare with."]
    with ConvertedDataset(paths[0], "library", {}) as dataset:
        size, fields, checksums = settings.size, dataset.fields, []
        if size is None and any(field.picture and field.shape is None for field in fields.values()):
            size = str(FALLBACK_SIZE)
            notes.append(f"The images differ in size, so they are resized to {Resize.of(size)}.")
        for batch in Loader(dataset, shuffle=False, size=size, device="cpu"):
            checksums.append(checksums_of(batch, fields))
    sample = [batch[name][0] for name in fields]
    is_image = next(iter(fields.values())).kind == "image"
    real, expected = [Path(os.path.abspath(path)) for path in paths], np.concatenate(checksums)
    return Data(
        real[0].parent,
        [
            replace(stored_subject(path, path.name), checksums=expected, path=str(given))
            for path, given in zip(real, paths, strict=True)
        ],
        len(dataset),
        len(dataset),
        len(dataset.classes),
        sum(value.nbytes for value in sample),
        tuple((sample[0].permute(1, 2, 0) if is_image else sample[0]).shape),
        size=size,
        loader_size=size,
        notes=tuple(notes),
    )
