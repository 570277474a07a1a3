"""Which copies of a source a run will make, and how large they will be."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.job.presets import side_before_crop
from fmtbench.bench.results.file import Variant
from fmtbench.bench.settings import ORIGINAL, RunSettings
from fmtbench.core.schema import Resize
from fmtbench.formats import FOLDER, FORMATS, load
from fmtbench.images.codec import JPEG_QUALITY

AS_IT_IS = Variant(ORIGINAL)
# Of decoded pixels, for photographs.
_SHARE_OF_RAW = {"raw": 1.0, "png": 0.7, "jpeg": 0.2}
# Storing smaller is tried only where the source's shorter side is this much longer.
_WORTH_SHRINKING = 1.1


def sizes_to_store(
    settings: RunSettings, side: int | None, shorter: float
) -> tuple[str | None, ...]:
    """For a transform that delivers `side` pixels from images whose shorter side is `shorter`."""
    if not settings.transforms:
        return (None,)
    sizes = settings.sizes
    if not sizes and side and shorter >= _WORTH_SHRINKING * side_before_crop(side):
        sizes = (str(side_before_crop(side)), None)
    resizes = (size and Resize.of(size, settings.fitting) for size in sizes or (None,))
    names = (
        str(each.height if each.fit == "shorter" else each) if each else None for each in resizes
    )
    return tuple(dict.fromkeys(names))


def _variants(
    settings: RunSettings, sizes: tuple[str | None, ...], small: str | None
) -> list[Variant]:
    """The usual choice comes first."""
    qualities = settings.qualities or (JPEG_QUALITY if settings.transform else None,)
    variants = []
    for size in sizes:
        if not small:
            usual = ["raw"]
        elif size:
            usual = ["jpeg" if settings.qualities else small, "raw"]
        elif settings.delivered_size:
            usual = ["jpeg", "raw"] if settings.qualities else ["raw", small]
        else:
            # Beside a smaller size, raw pixels at the full size would only fill the disk.
            usual = [*["jpeg"] * bool(settings.qualities), ORIGINAL, *["raw"] * (len(sizes) == 1)]
        for encoding in settings.encodings or usual:
            each = qualities if encoding == "jpeg" else (None,)
            variants += [Variant(encoding, size, quality) for quality in each]
    # The files' own bytes have their own size.
    return [*dict.fromkeys(AS_IT_IS if v.encoding == ORIGINAL else v for v in variants)]


def plan_copies(
    settings: RunSettings, sizes: tuple[str | None, ...], small_encoding: str | None
) -> list[Copy]:
    """`small_encoding` is the one most like the source's, or None if it has no images."""
    formats = [name for name in settings.formats or FORMATS if name != FOLDER]
    variants = _variants(settings, sizes, small_encoding)
    # A folder holds image files, and is copied only where it is named.
    loose = [v for v in variants if v.encoding in ("jpeg", "png") and FOLDER in settings.formats]
    variants = variants if formats else []
    if settings.transform and not (settings.accepts_loss or settings.encodings):
        # What is measured in every format is what may be advised.
        variants.sort(key=lambda variant: variant != AS_IT_IS)
    firsts = {variant.encoding: variant for variant in reversed(variants)}
    main = [variant for variant in variants if variant in firsts.values()]
    main = main if settings.encodings else main[:1]
    copies = [unmade(FOLDER, AS_IT_IS)]
    copies += [unmade(name, variant) for variant in main for name in formats]
    if "direct" in settings.readers or settings.transform or settings.qualities:
        # In the first format alone: what is stored matters far more than the format around it.
        copies += [unmade(formats[0], v, extra=True) for v in variants if v not in main]
    copies += [unmade(FOLDER, variant) for variant in loose]
    if "library" in settings.readers and not settings.transform:
        # Loose files, resized and then re-encoded, to tell those gains from a format's.
        controls = {variant: "encoding" for variant in main if variant != AS_IT_IS}
        if controls and settings.delivered_size and small_encoding:
            controls[firsts.get(small_encoding, Variant(small_encoding))] = "resizing"
        copies += [unmade(FOLDER, variant, step) for variant, step in controls.items()]
    return copies


def unmade(name: str, variant: Variant, control: str | None = None, extra: bool = False) -> Copy:
    encoding, size, quality = variant
    return Copy(name, encoding, control, 0, 0, None, extra=extra, size=size, quality=quality)


@dataclass(frozen=True)
class Outline:
    """As much of the data as can be known at a glance."""

    count: int
    copies: list[Copy]
    # For one core to decode a sample of the source, or 0 if it is already converted.
    decode_seconds: float
    decoded_bytes: int
    generated: bool = False

    @classmethod
    def of_source(
        cls,
        count: int,
        copies: list[Copy],
        file_bytes: float,
        raw_bytes: Callable[[str | None], float],
        decode: float,
    ) -> "Outline":
        """`raw_bytes` gives those of a decoded sample that is stored at a size."""

        def sized(copy: Copy) -> Copy:
            size = raw_bytes(copy.size) * _SHARE_OF_RAW.get(copy.encoding, 0) or file_bytes
            loose = copy.format == FOLDER
            on_disk = -(-size // 4096) * 4096 if loose else load(copy.format).writer.footprint(size)
            return replace(copy, sample_bytes=size, bytes_on_disk=int(on_disk * count))

        return cls(count, [*map(sized, copies)], decode, int(raw_bytes(None)))

    def with_count(self, count: int) -> "Outline":
        scaled = [
            replace(s, bytes_on_disk=s.bytes_on_disk * count // self.count) for s in self.copies
        ]
        return replace(self, count=count, copies=scaled)
