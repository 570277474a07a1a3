"""What a conversion was asked for, and the fields that follow from it."""

from dataclasses import dataclass, replace
from typing import Any

from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.schema import ASKED, BANDS, ENCODINGS, EVERY_MODE, Field, Resize
from fmtbench.formats import EVERY_FORMAT, FOLDER, load, with_option


def check_protocol(protocol: int | None, formats: tuple[str, ...]) -> None:
    used = with_option("pickle_protocol").intersection(formats)
    if protocol is not None and (protocol not in range(6) or not used):
        raise UsageError("--pickle-protocol is 0 to 5, and needs pickle among the formats.")


def check_quality(quality: int, encodings: tuple[str, ...]) -> None:
    require_whole("--quality", quality, 1)
    if quality > 100 or "jpeg" not in encodings:
        raise UsageError("--quality is 1 to 100, and needs the encoding jpeg.")


def lossless_encoding(mask: Field) -> str:
    return "png" if mask.dtype in ("uint8", "uint16") else "raw"


@dataclass(frozen=True)
class Settings:
    """All that shapes the output. A conversion resumes only under the same."""

    formats: tuple[str, ...]
    resize: Resize | None
    encoding: str
    # None keeps the depth of each field.
    mode: str | None
    keep_order: bool
    seed: int
    shards: int | None
    pickle_protocol: int | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        if not self.formats:
            raise UsageError(f"Name at least one format of: {', '.join(EVERY_FORMAT)}.")
        for name in self.formats:
            require_choice("format", name, (*EVERY_FORMAT, FOLDER))
        require_choice("encoding", self.encoding, ENCODINGS)
        require_choice("mode", self.mode or "rgb", EVERY_MODE)
        require_whole("seed", self.seed, 0)
        if self.shards is not None:
            require_whole("shards", self.shards, 1)
        check_protocol(self.pickle_protocol, self.formats)
        if self.quality is not None:
            check_quality(self.quality, (self.encoding,))

    def writer_options(self, classes: list[str]) -> dict[str, dict[str, Any]]:
        """By format."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        given["classes"] = classes
        return {
            name: {key: given[key] for key in load(name).options if key in given}
            for name in self.formats
        }

    def stored(self, field: Field) -> Field:
        """How a field of the source is kept. Only images may lose anything."""
        field = replace(field, rule=ASKED)  # Each stored value has passed the source's rule.
        if self.encoding == "jpeg" and field.mode == "gray16":
            raise UsageError(
                "JPEG cannot hold the mode gray16. Use the encoding raw or png, or --mode gray."
            )
        if field.mode == BANDS:
            if field.kind == "image" and self.encoding in ("jpeg", "png"):
                raise UsageError(
                    f"{self.encoding} cannot hold bands. Leave out --encoding, or for pictures "
                    "pass --mode rgb."
                )
            return replace(field, encoding="raw", resize=None)
        if field.picture and self.encoding == field.encoding == "original":
            return field
        encoding = self.encoding if field.picture and self.encoding != "original" else "raw"
        if field.kind == "mask" and encoding != "raw":
            encoding = lossless_encoding(field)
        return replace(field, encoding=encoding, resize=None)
