"""The rules for colour, alpha, bit depth and orientation."""

import re

import numpy as np
from PIL import ExifTags, Image

from fmtbench.core.columns import Array


def image_pixels(image: Image.Image, mode: str) -> Array:
    """H x W x C in the given mode, with anything transparent laid over white."""
    if image.mode.startswith("I") or image.mode == "F":
        deep = _sixteen_bits(image)
        if mode == "gray16":
            return deep[..., None]
        image = Image.fromarray((deep >> 8).astype(np.uint8))
    elif mode == "gray16" and has_deep_colour(image):
        raise ValueError(
            "it has 16-bit colour or alpha, of which only 8 bits can be read; save it as 16-bit "
            "grayscale, or as an array in a .npy file"
        )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if mode == "rgb":
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    gray = np.asarray(image if image.mode == "L" else image.convert("RGB").convert("L"))[..., None]
    return gray.astype(np.uint16) * 257 if mode == "gray16" else gray


def bands_of(image: Image.Image) -> Array:
    """H x W x C as the file has them, alpha included, but with a palette's colours looked up."""
    if not image.mode.startswith("I") and image.mode != "F" and has_deep_colour(image):
        raise ValueError("it has 16-bit colour, of which only 8 bits can be read; save it as TIFF")
    if image.mode in ("P", "PA", "1"):
        rgb = "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert("L" if image.mode == "1" else rgb)
    pixels = np.atleast_3d(np.asarray(image))
    return upright(pixels.astype(pixels.dtype.newbyteorder("=")), orientation_of(image))


def has_deep_colour(image: Image.Image) -> bool:
    return any(re.search(";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", []))


def _sixteen_bits(image: Image.Image) -> Array:
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= top):
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, outside 0 to {top}, and would "
            "be clipped; pass --mode bands to keep them"
        )
    deep: Array = (np.rint(values * 65535) if image.mode == "F" else values).astype(np.uint16)
    if "transparency" in image.info:
        deep[deep == image.info["transparency"]] = 65535
    return deep


def mask_ids(image: Image.Image, dtype: str) -> Array:
    """H x W: the stored numbers, which for a palette image are its indices and not its colours."""
    ids = np.asarray(image)
    if ids.ndim == 3:
        colours = ids[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (colours != colours[..., :1]).any():
            raise ValueError("a mask must hold class ids, not colours; save it as palette or gray")
        ids = ids[..., 0]
    # Pillow stores the true of a one-bit image as 255.
    converted: Array = (ids != 0 if ids.dtype == bool else ids).astype(dtype)
    if not np.can_cast(ids.dtype, dtype) and (converted != ids).any():
        raise ValueError(f"its ids do not fit {dtype}, the type of the other masks")
    return converted


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. Values that mean nothing count as upright."""
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation)
    except Exception:  # Broken metadata does not make the pixels wrong.
        return 1
    return int(orientation) if orientation is not None and orientation in range(1, 9) else 1


def upright(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
