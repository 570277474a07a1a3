"""Which copies of a source a run will make, and how large they will be."""

from dataclasses import dataclass, replace

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.settings import RunSettings
from fmtbench.formats import FOLDER, FORMATS, load

# Of decoded pixels, for photographs.
_SHARE_OF_RAW = {"raw": 1.0, "png": 0.7, "jpeg": 0.2}


def plan_copies(settings: RunSettings, resized: bool, small_encoding: str | None) -> list[Copy]:
    """`small_encoding` is the one most like the source's, or None if it has no images."""
    formats = [name for name in settings.formats or FORMATS if name != FOLDER]
    default = "raw" if settings.size or not small_encoding else "original"
    encodings = (settings.encodings or (default,)) if formats else ()
    copies = [_unmade(FOLDER, "original")]
    copies += [_unmade(name, encoding) for encoding in encodings for name in formats]
    if formats and small_encoding and not settings.encodings and "direct" in settings.readers:
        # In the first format alone: raw against encoded is often the largest effect of all.
        other = small_encoding if default == "raw" else "raw"
        copies.append(_unmade(formats[0], other, extra=True))
    if "library" in settings.readers:
        # Loose files, resized and then re-encoded, to tell those gains from a format's.
        controls = {encoding: "encoding" for encoding in encodings if encoding != "original"}
        if controls and resized and small_encoding:
            controls[small_encoding] = "resizing"
        copies += [_unmade(FOLDER, encoding, step) for encoding, step in controls.items()]
    return copies


def _unmade(name: str, encoding: str, control: str | None = None, extra: bool = False) -> Copy:
    return Copy(name, encoding, control, 0, 0, None, extra=extra)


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
            on_disk = -(-size // 4096) * 4096 if loose else load(copy.format).writer.footprint(size)
            return replace(copy, sample_bytes=size, bytes_on_disk=int(on_disk * count))

        return cls(count, [*map(sized, copies)], decode)

    def with_count(self, count: int) -> "Outline":
        scaled = [
            replace(s, bytes_on_disk=s.bytes_on_disk * count // self.count) for s in self.copies
        ]
        return replace(self, count=count, copies=scaled)
