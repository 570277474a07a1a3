"""The rules for colour, alpha and bit depth."""

import re

import numpy as np
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.core.schema import BANDS


def image_pixels(image: Image.Image, mode: str) -> Array:
    """H x W x C in the given mode, with anything transparent laid over white."""
    if image.mode.startswith("I") or image.mode == "F":
        deep = _sixteen_bits(image)
        if mode == "gray16":
            return deep[..., None]
        image = Image.fromarray((deep >> 8).astype(np.uint8))
    elif mode == "gray16" and has_deep_colour(image):
        raise ValueError("it has 16-bit colour or alpha; pass --mode bands to keep its values")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if mode == "rgb":
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    gray = np.asarray(image if image.mode == "L" else image.convert("RGB").convert("L"))[..., None]
    return gray.astype(np.uint16) * 257 if mode == "gray16" else gray


def bands_of(image: Image.Image) -> Array:
    """H x W x C as the file has them, alpha included, but with a palette's colours looked up."""
    if image.mode in ("P", "PA", "1"):
        rgb = "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert("L" if image.mode == "1" else rgb)
    pixels = np.atleast_3d(np.asarray(image))
    return pixels.astype(pixels.dtype.newbyteorder("="))


def has_deep_colour(image: Image.Image, data: bytes = b"") -> bool:
    """Whether the file has more than the 8 bits that Pillow keeps of colour and alpha."""
    if image.mode.startswith("I") or image.mode == "F":
        return False
    if image.format == "JPEG2000":  # The depth of the first component, less one.
        return data[data.find(b"\xff\x4f\xff\x51") + 42 :][:1] > b"\x07"
    tiles = [tile.args for tile in getattr(image, "tile", [])]
    if image.format == "PPM":
        return any(isinstance(args[-1], int) and args[-1] > 255 for args in tiles)
    return any(re.search(";16[BLN]", str(args)) for args in tiles)


def mode_to_keep(image: Image.Image, data: bytes = b"") -> str:
    """The mode that keeps its depth. Any picture of 8 bits counts as "rgb"."""
    # Pillow widens the 16 bits of a PGM file.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return "gray16"
    return BANDS if image.mode in ("I", "F") or has_deep_colour(image, data) else "rgb"


def require_kept(image: Image.Image, data: bytes, mode: str) -> None:
    """For a mode that was not asked for, and that suits most of the source's images."""
    own = mode_to_keep(image, data)
    if own != mode and not (mode.startswith("gray") and own == "rgb" and image.mode in ("1", "L")):
        has = "colour" if own == "rgb" else "more than 8 bits"
        raise ValueError(
            f"it has {has}, which {mode}, the mode of most of the images, would lose; pass --mode "
            f"{mode} to accept that, or --mode {own} to read them all like this one"
        )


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
