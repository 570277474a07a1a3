"""Which copies of a source a run makes."""

from dataclasses import dataclass

import numpy as np

from fmtbench.bench.data.copies import Subject
from fmtbench.bench.settings import RunSettings
from fmtbench.formats import FOLDER, FORMATS


@dataclass(frozen=True)
class Recipe:
    formats: tuple[str, ...]
    encodings: tuple[str, ...]
    # Tried in the first format alone: raw against encoded is often the largest effect of all.
    extra_encoding: str | None
    # Loose files, resized and then re-encoded, to tell those gains from a format's. By encoding.
    controls: dict[str, str]

    @classmethod
    def of(cls, settings: RunSettings, resized: bool, small_encoding: str | None) -> "Recipe":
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

    def copies(self) -> list[Subject]:
        return [
            _unmade(FOLDER, "original"),
            *(_unmade(name, encoding) for encoding in self.encodings for name in self.formats),
            *(_unmade(self.formats[0], e, extra=True) for e in filter(None, [self.extra_encoding])),
            *(_unmade(FOLDER, encoding, control=step) for encoding, step in self.controls.items()),
        ]


def _unmade(name: str, encoding: str, control: str | None = None, extra: bool = False) -> Subject:
    return Subject(name, encoding, "", np.empty(0), 0, 0, control=control, extra=extra)
