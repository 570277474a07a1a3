"""Datasets that were converted before, by fmtbench or another tool, measured where they are."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.bench.data.copies import Data, Subject
from fmtbench.bench.settings import FALLBACK_SIZE, RunSettings
from fmtbench.bench.trial.checks import checksums_of
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Resize
from fmtbench.dataset.stored import StoredDataset
from fmtbench.loading.loader import Loader


def stored_subject(manifest: Manifest, folder: str) -> Subject:
    """With no checksums yet."""
    encoding = next(iter(manifest.fields.values())).encoding
    sample_bytes = manifest.payload / manifest.count
    return Subject(manifest.format, encoding, folder, np.empty(0), manifest.size, sample_bytes)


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


def _reference(subject: Subject, folder: Path) -> StoredDataset:
    try:
        return subject.open(folder, "library", {})
    except UnsupportedError:  # Its framework is not installed.
        return subject.open(folder, "direct", {}, strictly=False)


def existing_data(folder: Path, subjects: list[Subject], settings: RunSettings) -> Data:
    notes = ["The data was already converted, so there is no plain folder to compare with."]
    with _reference(subjects[0], folder) as dataset:
        size, fields, checksums = settings.size, dataset.fields, []
        if size is None and any(field.picture and field.shape is None for field in fields.values()):
            size = str(FALLBACK_SIZE)
            notes.append(f"The images differ in size, so they are resized to {Resize.of(size)}.")
        for batch in Loader(dataset, shuffle=False, size=size, world_size=1, device="cpu"):
            checksums.append(checksums_of(batch, fields))
    sample, expected = [batch[name][0] for name in fields], np.concatenate(checksums)
    is_image = next(iter(fields.values())).kind == "image"
    return Data(
        folder,
        [replace(subject, checksums=expected) for subject in subjects],
        len(dataset),
        len(dataset),
        len(dataset.classes),
        sum(value.nbytes for value in sample),
        tuple((sample[0].permute(1, 2, 0) if is_image else sample[0]).shape),
        size=size,
        loader_size=size,
        notes=(*notes, *dataset.notes),
    )
