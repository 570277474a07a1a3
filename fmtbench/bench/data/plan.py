"""Which copies of a source a run will make, and how large they will be."""

from dataclasses import dataclass, replace

import numpy as np

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.settings import RunSettings
from fmtbench.formats import FOLDER, FORMATS, load

# Of decoded pixels, for photographs.
_SHARE_OF_RAW = {"raw": 1.0, "png": 0.7, "jpeg": 0.2}


@dataclass(frozen=True)
class CopyPlan:
    formats: tuple[str, ...]
    encodings: tuple[str, ...]
    # Tried in the first format alone: raw against encoded is often the largest effect of all.
    extra_encoding: str | None
    # Loose files, resized and then re-encoded, to tell those gains from a format's. By encoding.
    controls: dict[str, str]

    @classmethod
    def of(cls, settings: RunSettings, resized: bool, small_encoding: str | None) -> "CopyPlan":
        """`small_encoding` is the one most like the source's, or None if it has no images."""
        formats = tuple(name for name in settings.formats or FORMATS if name != FOLDER)
        default = "raw" if settings.size or not small_encoding else "original"
        encodings = (settings.encodings or (default,)) if formats else ()
        explores = (
            formats and small_encoding and not settings.encodings and "direct" in settings.readers
        )
        extra = (small_encoding if default == "raw" else "raw") if explores else None
        controls = {encoding: "encoding" for encoding in encodings if encoding != "original"}
        if controls and resized and small_encoding:
            controls[small_encoding] = "resizing"
        return cls(formats, encodings, extra, controls if "library" in settings.readers else {})

    def copies(self) -> list[Copy]:
        return [
            _unmade(FOLDER, "original"),
            *(_unmade(name, encoding) for encoding in self.encodings for name in self.formats),
            *(_unmade(self.formats[0], e, extra=True) for e in filter(None, [self.extra_encoding])),
            *(_unmade(FOLDER, encoding, control=step) for encoding, step in self.controls.items()),
        ]


def _unmade(name: str, encoding: str, control: str | None = None, extra: bool = False) -> Copy:
    return Copy(name, encoding, "", np.empty(0), 0, 0, control=control, extra=extra)


@dataclass(frozen=True)
class Outline:
    """As much of the data as can be known at a glance."""

    count: int
    copies: list[Copy]
    # For one core to decode a sample of the source, or 0 if it is already converted.
    decode_seconds: float

    @classmethod
    def of_source(
        cls, count: int, copies: list[Copy], file_bytes: float, raw_bytes: int, decode: float
    ) -> "Outline":
        def sized(copy: Copy) -> Copy:
            size = raw_bytes * _SHARE_OF_RAW.get(copy.encoding, 0) or file_bytes
            loose = copy.format == FOLDER
            on_disk = -(-size // 4096) * 4096 if loose else load(copy.format).footprint(size)
            return replace(copy, sample_bytes=size, bytes_on_disk=int(on_disk * count))

        return cls(count, [*map(sized, copies)], decode)

    def with_count(self, count: int) -> "Outline":
        scaled = [
            replace(s, bytes_on_disk=s.bytes_on_disk * count // self.count) for s in self.copies
        ]
        return replace(self, count=count, copies=scaled)
