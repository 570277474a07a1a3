"""What a column probably is, by its name and its shape, in any kind of source."""

import re
from collections.abc import Sequence

from fmtbench.core.errors import UsageError

# The fields that a column can become by its name alone.
ROLES = ("image", "label", "mask")
# A picture in one of these fields holds ids, and not colours.
MASK_FIELDS = ("mask", "label")
_MASK_WORD = r"(mask|seg(mentation)?|label|annot(ation)?|(seg|label|tri)map)s?|semantic"
_CAPTION = r"te?xt|captions?|prompt|sentence|alt[ _-]?text|transcription"
_NAMES = {
    "image": r"images?|imgs?|data|x|pixels|inputs?|volumes?|image[_/](raw|encoded|bytes|data)"
    r"|img_(raw|data)|jpe?g|png|npy",
    "label": r"labels?|y|targets?|cls|class(es)?|class_(id|idx)|fine_labels?|image/class/label",
    "mask": r"masks?|seg(mentation)?|image/segmentation/class/encoded",
    "text": _CAPTION,
    "boxes": r"(gt_)?(boxes|(b|bounding_?)box(es)?)",
    "key": r"(image/)?(file_?names?|paths?|keys?)",
}
# People head a list's columns otherwise than programs name arrays: there, y is a coordinate.
_HEADINGS = {
    "label": r"(label|class|category|target)([ _.-]?(id|idx|index|name))?|labels",
    "mask": r".*(mask|seg|label|annot).*",
    "text": _CAPTION,
    "key": r"id|idx|index|n[or]\.?|row([ _.]?(id|names?))?|unnamed: 0.*|\.+1?"
    r"|(image|img|sample)[ _-]?id",
    "path": r"((f|file|image|img|photo|picture|path|name|id|code|rel|full)s?\d?[ _.-]?){1,3}",
}
_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
_CORNER_AND_SIZE = [
    f"{corner} {size}"
    for corner in ("x y", "xmin ymin", "left top")
    for size in ("w h", "width height")
]


def suggests(name: str, role: str, heading: bool = False) -> bool:
    return re.fullmatch((_HEADINGS if heading else _NAMES)[role], name) is not None


def names_a_mask(name: str) -> bool:
    """Of a picture, such as `annotation` or `seg_map`, but not `annotated_image`."""
    words = re.split(r"[\W_\d]+", name.lower())
    return any(re.fullmatch(_MASK_WORD, word) for word in words) and "rgb" not in words


def names_coordinates(name: str) -> bool:
    places = r"(.*_)?((b|bounding_?)?box(es)?|keypoints?|landmarks?|polygons?|[xy]_?m(in|ax))"
    return re.fullmatch(places, name.lower()) is not None


def unmoved(name: str, where: object) -> UsageError:
    return UsageError(
        f"The {name} of {where} looks like coordinates, which would not move with a resized or cut "
        "image. If it holds boxes in pixels, pass --fields boxes=COLUMN for two corners, or "
        "xywh=COLUMN for a corner and a size. A Python dataset gives two corners as `boxes`. "
        "To keep the numbers as they are, name the field in --fields, or rename it."
    )


def channel_axis(shape: Sequence[int], ends: Sequence[int]) -> int | None:
    """The first of `ends` that could be an image's channels."""
    return next((axis for axis in ends if len(shape) == 3 and shape[axis] in (1, 3)), None)


def box_headings(headings: Sequence[str]) -> tuple[list[int], bool] | None:
    """The places of a box's four columns, and whether the last two are a width and a height."""
    names = [re.sub(r"[\W_]|^\W*b?box", "", heading.lower()) for heading in headings]
    for known in (*_CORNERS, *_CORNER_AND_SIZE):
        if {*known.split()} <= {*names}:
            return [*map(names.index, known.split())], known in _CORNER_AND_SIZE
    return None
