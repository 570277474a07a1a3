"""Turning pictures upright, and the one rule for what was drawn on them."""

from collections.abc import Collection

from PIL import ExifTags, Image

from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError

# What masks and boxes were drawn on: the pixels as the file has them, or the picture as it shows.
STORED, UPRIGHT = DRAWN_ON = ("stored", "upright")


class OrientationError(SourceError):
    """A setting is missing. That is no fault of one sample, so it cannot be skipped."""


def drawn_on(given: str | None, fitting: Collection[str], doubt: str) -> str:
    """As the user has said, or else the only way in which the sizes fit."""
    if given or len(fitting) == 1:
        return given or next(iter(fitting))
    raise OrientationError(
        f"{doubt}. If the annotations were drawn on the pixels as they are stored, as Pillow and "
        "nibabel read them, pass --drawn-on stored. If they were drawn on the picture as a viewer "
        'shows it, pass --drawn-on upright. In Python, that is drawn_on="stored" or "upright".'
    )


def meant(tag: object) -> int:
    """An orientation from 1 to 8. Values that mean nothing count as upright."""
    return next((orientation for orientation in range(1, 9) if orientation == tag), 1)


def orientation_of(image: Image.Image) -> int:
    """The turn that its pixels still need. Pillow itself turns a TIFF's."""
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        return meant(exif.get(ExifTags.Base.Orientation))
    except Exception:  # Broken metadata does not make the pixels wrong.
        return 1


def undoing(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)


def upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation >= 5 else (height, width)


def upright(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def upright_boxes(boxes: Array, height: int, width: int, orientation: int) -> Array:
    """What `upright` does to the pixels, which had this height and width."""
    if orientation >= 5:
        boxes, height, width = boxes[:, [1, 0, 3, 2]], width, height
    if orientation in (2, 3, 6, 7):
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
    if orientation in (3, 4, 7, 8):
        boxes = boxes[:, [0, 3, 2, 1]] * (1, -1, 1, -1) + (0, height, 0, height)
    return boxes
