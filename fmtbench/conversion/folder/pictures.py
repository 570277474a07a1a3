"""One picture of a copy. Pillow and OpenCV read it as they read its original, only smaller.

It keeps its colour type, its depth and its orientation tag, and its pixels are never turned. Both
libraries tell a file's type by its content, so it keeps its name in another encoding too.
"""

import io
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fmtbench.conversion.folder.settings import CopySettings, UntrueError
from fmtbench.images import arrays, codec, tiff
from fmtbench.images.colour import has_deep_colour
from fmtbench.images.geometry import View, fitted
from fmtbench.images.headers import stored_size
from fmtbench.images.orientation import STORED, OrientationError, upright_size
from fmtbench.sources.roles import names_a_mask

# What became of a picture.
KEPT, REWRITTEN, MASK, RECODED, FIRST_FRAME = "kept", "image", "mask", "recoded", "first frame"
_JPEG_SIDE = 65_500
_GEOTIFF = {33550, 33922, 34264}
# The colour types that each encoding holds as they are.
_HOLDS = {"JPEG": ("L", "RGB"), "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")}
# A picture with no more values than this is a mask, and with the second if its path says so.
_FEW_VALUES, _FEW_IF_NAMED = 32, 256


def view_of(key: str, stored: tuple[int, int, int], settings: CopySettings) -> View:
    """Of the pixels as they are stored. `stored` is their `stored_size`."""
    resize, (height, width, turn) = settings.resize, stored
    if resize is None or (resize.fit == "shorter" and min(height, width) <= resize.height):
        return View((height, width), (0, 0, height, width), (height, width))
    if turn >= 5 and resize.height != resize.width and settings.drawn_on != STORED:
        if settings.drawn_on is None:
            raise OrientationError(
                f"{key} has orientation {turn}, so Pillow and OpenCV differ on which side is its "
                "height. Give --size as one number, or pass --drawn-on stored for Pillow's view or "
                "--drawn-on upright for OpenCV's."
            )
        resize = type(resize)(*upright_size(resize.height, resize.width, turn), resize.fit)
    return fitted(resize, height, width)


def copied(key: str, data: bytes, settings: CopySettings) -> tuple[bytes, str]:
    """Its bytes in the copy, and what became of it. A damaged file may raise anything."""
    if data.startswith(arrays.TIFF):
        _require_plain_tiff(data)
    image, stored = codec.open_image(data), stored_size(data)
    view, own = view_of(key, stored, settings), "JPEG" if image.format == "MPO" else image.format
    resized = (view.box[2:], view.canvas or view.size, view.size) != (view.whole,) * 3
    if has_deep_colour(image, data):
        if resized:
            raise UntrueError("its colours have more than the 8 bits that Pillow can write")
        return data, KEPT
    lossy, animated = _is_lossy(image, data), own != "JPEG" and getattr(image, "is_animated", False)
    told = settings.masks is not None and key.startswith(f"{settings.masks}/")
    if own == "JPEG" and not told and view.reduction > 1:
        image.draft(None, (image.width // view.reduction, image.height // view.reduction))
    image.load()
    is_mask = told or (not lossy and _holds_ids(key, image))
    wanted = ("PNG" if lossy else own) if is_mask else _encoding(image, view, settings) or own
    recoded = not is_mask and (wanted != own or (own == "JPEG" and settings.encoding == "jpeg"))
    if not (resized or recoded):
        return data, MASK if is_mask else KEPT
    options = _options(image, str(wanted), lossy, stored[2], settings)
    stream = io.BytesIO()
    _viewed(image, view, is_mask).save(stream, wanted, **options)
    if not resized and wanted == own and stream.tell() >= len(data):
        return data, KEPT
    how = RECODED if wanted != own else FIRST_FRAME if animated else REWRITTEN
    return stream.getvalue(), MASK if is_mask else how


def _require_plain_tiff(data: bytes) -> None:
    if more := tiff.beyond_one_picture(data):
        raise UntrueError(f"it has {more}")
    if tiff.orientation(data) != 1:
        raise UntrueError("it is a TIFF with an orientation, which only some readers apply")
    if _GEOTIFF & {*codec.open_image(data).getexif()}:
        raise UntrueError("its GeoTIFF tags place each of its pixels on the map")


def _is_lossy(image: Image.Image, data: bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in data
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def _holds_ids(key: str, image: Image.Image) -> bool:
    """Whether blending its values could make up new ones: few values, or flat areas alone."""
    if image.mode in ("1", "P", "PA") or re.search("depth|disparity", key, re.I):
        return image.mode not in ("RGB", "RGBA")
    most = _FEW_IF_NAMED if names_a_mask(key) else _FEW_VALUES
    pixels = np.atleast_3d(np.asarray(image))
    if len(np.unique(pixels)) <= most if pixels.itemsize > 1 else image.getcolors(most):
        return True
    # In a photograph or a smoothed drawing, most changes of value are followed by another.
    edges = (pixels[:, 1:] != pixels[:, :-1]).any(2)
    return bool(
        5 * edges.sum() < edges.size and 4 * (edges[:, 1:] & edges[:, :-1]).sum() < edges.sum()
    )


def _encoding(image: Image.Image, view: View, settings: CopySettings) -> str | None:
    """The one that was asked for, if it can hold this picture."""
    wanted = settings.encoding.upper()
    lost = image.has_transparency_data or max(view.canvas or view.size) > _JPEG_SIDE
    held = image.mode in _HOLDS.get(wanted, ()) and not (wanted == "JPEG" and lost)
    return wanted if held else None


def _viewed(image: Image.Image, view: View, is_mask: bool) -> Image.Image:
    # Not Pillow's resize, which blanks the colours under transparent pixels.
    pixels = np.atleast_3d(np.asarray(image))
    viewed = view.apply(pixels, nearest=is_mask).astype(pixels.dtype, copy=False)
    if image.mode == "1":
        return Image.fromarray(viewed[..., 0])
    result = Image.frombytes(image.mode, viewed.shape[1::-1], viewed.tobytes())
    if image.palette is not None and image.mode in ("P", "PA"):
        result.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    return result


def _options(
    image: Image.Image, wanted: str, lossy: bool, turn: int, settings: CopySettings
) -> dict[str, Any]:
    # Without `optimize`, which would renumber the ids of a GIF.
    options: dict[str, Any] = {"optimize": False, "compress_level": 3}
    options |= {
        name: image.info[name] for name in ("icc_profile", "transparency") if name in image.info
    }
    # Pillow's `exif_transpose` also takes an orientation from XMP, and OpenCV does not.
    if b"Orientation" in (xmp := image.info.get("xmp") or b""):
        options["xmp"] = xmp
    if turn != 1:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = turn
    if wanted == "TIFF":
        options["compression"] = image.info.get("compression")
    if wanted == "JPEG" or (lossy and wanted != "PNG"):
        return options | {"quality": settings.quality or codec.JPEG_QUALITY}
    return options | {"lossless": True, "exact": True}
