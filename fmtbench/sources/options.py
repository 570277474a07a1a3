"""What the user has said of how to read a source."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from fmtbench.core.errors import require_choice
from fmtbench.images.orientation import DRAWN_ON
from fmtbench.sources.classes import Classes

PathLike = str | os.PathLike[str]
# For another tool's dataset: our name of each field, and theirs.
FieldMap = str | Mapping[str, str]


@dataclass(frozen=True)
class SourceOptions:
    classes: Classes | None = None
    columns: str | None = None
    masks: PathLike | None = None
    root: PathLike | None = None
    charset: str | None = None
    fields: FieldMap | None = None
    drawn_on: str | None = None
    # As torchvision's ImageFolder, which takes no notice of the other files in a folder.
    ignore_annotations: bool = field(default=False, compare=False)
    # No column is boxes or a mask by its name alone. That matches a dataset that has them so.
    plain_columns: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.drawn_on is not None:
            require_choice("value of --drawn-on", self.drawn_on, DRAWN_ON)

    @property
    def finds_targets(self) -> bool:
        return not (self.ignore_annotations or self.plain_columns)

    @property
    def images_alone(self) -> bool:
        return self.ignore_annotations or self.columns == "image:image"
