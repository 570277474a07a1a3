"""Datasets that were converted before, by fmtbench or another tool, measured where they are."""

from dataclasses import replace
from pathlib import Path

from fmtbench.bench.data.checksums import stored_checksums
from fmtbench.bench.data.copies import Copy, Data
from fmtbench.bench.settings import RunSettings
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.dataset.stored import StoredDataset
from fmtbench.loading.loader import Loader


def refuse_conversion_options(settings: RunSettings, also: object = None) -> None:
    given = (settings.encodings, settings.qualities, settings.limit, settings.baseline, also)
    if any(given) or settings.pickle_protocol is not None:
        raise UsageError(
            f"{settings.source} is already converted, so --encoding, --quality, --limit, "
            "--baseline, --pickle-protocol and the options for reading a source do not apply."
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


def reference(copy: Copy, folder: Path) -> StoredDataset:
    try:
        return copy.open(folder, "library", {})
    except UnsupportedError:  # Its framework is not installed.
        return copy.open(folder, "direct", {}, strictly=False)


def existing_data(folder: Path, copies: list[Copy], settings: RunSettings) -> Data:
    notes = ["The data was already converted, so there is no plain folder to compare with."]
    size, options = settings.delivered_size, {"world_size": 1, "device": "cpu"}
    with reference(copies[0], folder) as dataset:
        fields, (_, expected) = dataset.fields, stored_checksums(dataset, size, **options)
        batch = next(iter(Loader(dataset, 1, shuffle=False, size=size, world_size=1, workers=0)))
    fields = {name: field for name, field in fields.items() if not field.listed}
    sample, first = [batch[name][0] for name in fields], next(iter(fields.values()))
    shape = tuple((sample[0].permute(1, 2, 0) if first.kind == "image" else sample[0]).shape)
    return Data(
        folder,
        [replace(copy, checksums=expected) for copy in copies],
        len(dataset),
        len(dataset),
        len(dataset.classes),
        sum(value.nbytes for value in sample),
        shape if size else first.shape,
        size=size,
        loader_size=size,
        notes=(*notes, *dataset.notes),
    )
