"""What a column, a file or a folder probably is, by its name, in any kind of source."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fmtbench.core.errors import UsageError
from fmtbench.sources.splits import WORD

# The fields that a column can become by its name alone.
ROLES = ("image", "label", "mask")
# A picture in one of these fields holds ids, and not colours.
MASK_FIELDS = ("mask", "label")
# What the name of a mask's file may have beyond its image's.
MASK_ENDING = r"[_.-](mask|gt|seg(mentation)?|label)"
_MASK_WORD = r"(mask|seg(mentation)?|label|annot(ation)?|(seg|label|tri)map)s?|semantic"
_CAPTION = r"te?xt|captions?|prompt|sentence|alt[ _-]?text|transcription"
_NAMES = {
    "image": r"images?|imgs?|data|x|pixels|inputs?|volumes?|image[_/](raw|encoded|bytes|data)"
    r"|img_(raw|data)|jpe?g|png|npy",
    "label": r"labels?|y|targets?|cls|class(es)?|class_(id|idx)|fine_labels?|image/class/label",
    "mask": r"masks?|seg(mentation)?|image/segmentation/class/encoded",
    "text": _CAPTION,
    "boxes": r"(gt_)?(boxes|(b|bounding_?)box(es)?)",
    "labels": r"(categor(y|ies)|labels?|class(es)?)(_ids?)?",
    "key": r"(image/)?(file_?names?|paths?|keys?)",
}
# People head a list's columns otherwise than programs name arrays: there, y is a coordinate.
_HEADINGS = {
    "label": r"(label|class|category|target)([ _.-]?(id|idx|index|name))?|labels|choice",
    # Where no heading says label, these are still none.
    "no label": r"width|height|fold|split|set|subset|usage|partition",
    # These are the parts of one vector, and no quantities of their own.
    "part": r"(.*[ _.-])?[xyzwh]|.*\d",
    "mask": r".*(mask|seg|label|annot).*",
    "text": _CAPTION,
    "key": r"id|idx|index|n[or]\.?|row([ _.]?(id|names?))?|unnamed: 0.*|\.+1?"
    r"|(image|img|sample)[ _-]?id",
    "path": r"((f|file|image|img|photo|picture|path|name|id|code|rel|full)s?\d?[ _.-]?){1,3}",
}
_IMAGES = r"((jpe?g|png|raw|all)[ _-]?)?(images?|imgs?)|jpe?g|leftimg8bit"
# Each without any split or number in its name.
_FOLDERS = {
    "images": _IMAGES,
    "derived": r"annotations?|masks|labels|gt(fine)?|ground[ _-]?truths?|segmentation\w*|trimaps"
    r"|\w*visuali[sz]ations?|thumbnails",
    "mask": r"mask|label",
    "unsorted": rf"{_IMAGES}|data|all|unknown|unlabell?ed|default|obj|obj_+data|part|batch|shard",
}
_BOXES = r"(b|bounding.?)?box(es)?"
_COORDINATES = (
    rf"({_BOXES}|(bnd|ro?bnd|r)box(es)?)(.?2d)?|obb|poly(gon|line|2d)s?|key.?points?|kpts?|kps"
    r"|landmarks?|contours?|[xy].?m(in|ax)"
)
# In an annotation file these are coordinates too. An array of such a name may be anything.
_PLACES = (
    r"rect(angle)?s?|rois?|polys?|points?|pts|joints|coord(inate)?s?|vertices|segmentation|rle"
    r"|encoded.?pixels|prediction.?string|region.?shape.*|[xy].?(tl|br|cent(er|re)|\d*)|c[xy]|[xy]c"
    r"|(min|max)[xy]|left|top|[xywh]{4}"
)
_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
_CORNER_AND_SIZE = [
    f"{corner} {size}"
    for corner in ("x y", "xmin ymin", "left top")
    for size in ("w h", "width height")
]


def suggests(name: str, role: str, heading: bool = False) -> bool:
    return re.fullmatch((_HEADINGS if heading else _NAMES)[role], name) is not None


@lru_cache(1024)
def role_of(name: str) -> str | None:
    """What the last word of a path or a pattern suggests. For `labels/n_*`, that is the folder."""
    for step in reversed(re.split("[/@]", name.lower())):
        word = WORD.sub("", step).replace("*", "").strip("_-.: ").partition(".")[0].strip("_-")
        if role := next((role for role in (*ROLES, "text", "key") if suggests(word, role)), None):
            return role
        if "*" not in step:
            return None
    return None if re.search("[a-z]", WORD.sub("", name.lower())) else "image"


def role_in(file: str) -> tuple[str, str]:
    """Of a file that holds one field, as `train_y.h5` does: that, and the rest of its name."""
    pieces = re.split(r"([\W_]+)", file.lower())
    # `data` is in the names of all kinds of file.
    for place in sorted(range(len(pieces)), key=lambda place: (pieces[place] == "data", -place)):
        for role in (role for role in ROLES if suggests(pieces[place], role)):
            if place < len(pieces) - 1 or "." not in file:
                return role, "".join([*pieces[:place], "*", *pieces[place + 1 :]])
    return "", file


def is_folder_of(name: str, *kinds: str) -> bool:
    """The kinds are "images", what is "derived" from them, "mask", and any that is "unsorted"."""
    bare = WORD.sub("", name.lower()).rstrip("0123456789").strip(" _-")
    if not bare:
        return bool(WORD.search(name.lower())) and bool({"images", "unsorted"} & {*kinds})
    return any(re.fullmatch(_FOLDERS[kind], bare) for kind in kinds)


def names_a_mask(name: str) -> bool:
    """Of a picture, such as `annotation` or `seg_map`, but not `annotated_image`."""
    words = re.split(r"[\W_\d]+", name.lower())
    return any(re.fullmatch(_MASK_WORD, word) for word in words) and "rgb" not in words


def image_stem(stem: str) -> str:
    """Of the image that a mask such as `a_mask` belongs to."""
    return re.sub(f"{MASK_ENDING}$", "", stem)


def names_boxes(name: str) -> bool:
    return _ends_in(_BOXES, name)


def names_coordinates(name: str) -> bool:
    return _ends_in(_COORDINATES, name)


def names_places(name: str) -> bool:
    """Whether a heading, a key or a tag of an annotation file is one for coordinates."""
    return _ends_in(f"{_COORDINATES}|{_PLACES}", name)


@lru_cache(1024)
def _ends_in(words: str, name: str) -> bool:
    parted = re.sub("(?<=[a-z])(?=[A-Z])", "_", name)
    return re.fullmatch(rf"(.*[\W_])?({words})", parted, re.I) is not None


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
