"""What the user has said of how to read a source."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fmtbench.core.errors import UsageError, require_choice
from fmtbench.images.orientation import DRAWN_ON

PathLike = str | os.PathLike[str]
Classes = PathLike | Sequence[str]
# For another tool's dataset: our name of each field, and theirs.
FieldMap = str | Mapping[str, str]


# As --columns, these suit any source: the first ignores its annotations, the second its labels.
IMAGES_ALONE, NO_LABELS = "image:image", "label:skip"


@dataclass(frozen=True)
class SourceOptions:
    classes: Classes | None = None
    columns: str | None = None
    masks: PathLike | None = None
    root: PathLike | None = None
    charset: str | None = None
    fields: FieldMap | None = None
    drawn_on: str | None = None
    captions: str = "each"
    # As torchvision's ImageFolder, which takes no notice of the other files in a folder.
    ignore_annotations: bool = field(default=False, compare=False)
    # No column is boxes or a mask by its name alone. That matches a dataset that has them so.
    plain_columns: bool = field(default=False, compare=False)
    # For samples that join or check a dataset: a reading that is probably not meant is taken too.
    lenient: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.drawn_on is not None:
            require_choice("value of --drawn-on", self.drawn_on, DRAWN_ON)
        require_choice("value of --captions", self.captions, ("each", "all"))
        try:
            "".encode("utf-8" if self.charset is None else self.charset)
        except LookupError:
            raise UsageError(
                f"Unknown character set {self.charset!r}. Try gbk or cp1252."
            ) from None

    @property
    def finds_targets(self) -> bool:
        return not (self.ignore_annotations or self.plain_columns)

    @property
    def checks_labels(self) -> bool:
        """Whether labels that are all alike are refused. The user's own word for them is not."""
        named = "label" in f"{self.columns} {self.fields}"
        return not (self.lenient or named or self.classes is not None)

    @property
    def images_alone(self) -> bool:
        return self.columns == IMAGES_ALONE


@dataclass(frozen=True)
class Request(SourceOptions):
    """The options as the readers of loose files take them, with their paths looked up."""

    classes: list[str] | None = None
    masks: Path | None = None
    root: Path | None = None
    # Folders to pass over, such as the output.
    exclude: Collection[Path] = ()
