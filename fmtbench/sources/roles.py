"""What a column probably is, by its name and its shape, in any kind of source."""

import re
from collections.abc import Sequence

# The fields that a column can become by its name alone.
ROLES = ("image", "label", "mask")
# A picture in one of these fields holds ids, and not colours.
MASK_FIELDS = ("mask", "label")
_NAMES = {
    "image": r"images?|imgs?|data|x|pixels|inputs?|volumes?|image[_/](raw|encoded|bytes|data)"
    r"|img_(raw|data)|jpe?g|png|npy",
    "label": r"labels?|y|targets?|cls|class(es)?|class_(id|idx)|fine_labels?|image/class/label",
    "mask": r"masks?|seg(mentation)?|image/segmentation/class/encoded",
    "key": r"(image/)?(file_?names?|paths?|keys?)",
}
# People head a list's columns otherwise than programs name arrays: there, y is a coordinate.
_HEADINGS = {
    "label": r"(label|class|category|target)([ _-]?(id|idx|index|name))?|labels",
    "mask": r".*(mask|seg|label|annot).*",
    "key": r"|id|idx|index|no\.?|unnamed: 0|(image|img|sample)[ _-]?id",
}


def suggests(name: str, role: str, heading: bool = False) -> bool:
    return re.fullmatch((_HEADINGS if heading else _NAMES)[role], name) is not None


def channel_axis(shape: Sequence[int], ends: Sequence[int]) -> int | None:
    """The first of `ends` that could be an image's channels."""
    return next((axis for axis in ends if len(shape) == 3 and shape[axis] in (1, 3)), None)
