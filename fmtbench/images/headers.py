"""What the header of a file says of its size, its orientation and its colours."""

import io
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from fmtbench.core.schema import BANDS, MODES
from fmtbench.images import arrays, codec, jpeg, tiff
from fmtbench.images.colour import mode_to_keep
from fmtbench.images.orientation import orientation_of, undoing, upright_size

_HEAD, _TAIL = 32, 1 << 16


def stored_size(picture: Any, name: str = "image") -> tuple[int, int, int]:
    """The height and the width of the pixels in a file or an array, and their orientation."""
    if not isinstance(picture, bytes):
        return picture.shape[0], picture.shape[1], 1
    if size := _plain_jpeg_size(picture):
        return *size, 1
    if picture.startswith(arrays.TIFF) or not codec.is_picture(picture):
        turn = tiff.orientation(picture) if picture.startswith(arrays.TIFF) else 1
        height, width = size_of(picture, name)
        return *upright_size(height, width, undoing(turn)), turn
    image = codec.open_image(picture)
    return image.height, image.width, _orientation(image, picture)


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Of one with no orientation. Pillow takes much longer to open it."""
    plain = data.startswith(jpeg.SIGNATURE) and not jpeg.has_exif(data)
    return found[:2] if plain and (found := jpeg.size_and_colours(data)) else None


def _orientation(image: Image.Image, data: bytes) -> int:
    if image.format == "PNG" and "exif" not in image.info and b"eXIf" in data:
        image.load()  # The block may lie behind the pixels.
    return orientation_of(image)


def size_of(data: bytes, name: str = "image") -> tuple[int, ...]:
    """Once it is upright."""
    if (size := _plain_jpeg_size(data)) and size[0] * size[1] <= codec.MAX_PIXELS:
        return size
    if codec.is_array(data) or codec.is_beyond_pillow(data):
        return codec.layout_of(data, name)[0][:2]
    image = codec.open_image(data)
    return upright_size(image.height, image.width, _orientation(image, data))


def size_in_file(path: str, turned: bool = True) -> tuple[int, ...]:
    """As `size_of`, from as little of the file as will tell. A damaged one may raise anything."""
    with open(path, "rb") as file:
        start = file.read(_HEAD)
        if codec.is_picture(start) and not (turned and start.startswith(arrays.TIFF)):
            # A PNG may keep its orientation behind its pixels.
            is_png = turned and start.startswith(b"\x89PNG")
            file.seek(max(0, file.seek(0, io.SEEK_END) - _TAIL) if is_png else 0)
            if not (is_png and b"eXIf" in file.read()):
                file.seek(0)
                return _header(file, turned)[0]
        file.seek(0)
        return size_of(file.read())


def peek(path: str, turned: bool = True) -> tuple[tuple[int, ...], str] | None:
    """An array's shape and dtype, or a picture's size and the dtype in which Pillow has it."""
    try:
        with open(path, "rb") as file:
            return _header(file, turned)
    except Exception:  # Decoding reports it, with the cause.
        return None


def _header(file: BinaryIO, turned: bool) -> tuple[tuple[int, ...], str]:
    is_array = codec.is_array(file.read(8))
    file.seek(0)
    if is_array:
        shape, _, dtype = arrays.numbers_header(file)
        return shape, dtype.name
    image = Image.open(file, formats=codec.FILE_TYPES)
    size = upright_size(image.height, image.width, orientation_of(image) if turned else 1)
    return size, "int32" if image.mode == "I" else "uint16" if "16" in image.mode else "uint8"


def mode_of(picture: Any) -> str:
    """The mode that keeps every bit of a file or of an H x W x C array. 8 bits count as "rgb"."""
    if isinstance(picture, bytes) and codec.is_array(picture):
        picture = arrays.npy_view(picture)
    if not isinstance(picture, bytes):
        layout = (picture.dtype.name, np.atleast_3d(picture).shape[2])
        return "rgb" if layout[0] == "uint8" else "gray16" if layout == MODES["gray16"] else BANDS
    if codec.is_beyond_pillow(picture):
        return BANDS
    return mode_to_keep(Image.open(io.BytesIO(picture), formats=codec.FILE_TYPES), picture)


def colour_type(data: bytes) -> str:
    """What a file that has decoded holds: one of the modes, or "cmyk", "palette", "alpha"."""
    if codec.is_array(data):
        return "array"
    if data.startswith(jpeg.SIGNATURE) and (found := jpeg.size_and_colours(data)):
        return "gray" if found[2] == "Gray" else "rgb"
    image = codec.open_image(data)
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
        return "first frame of an animation"
    if (deep := mode_to_keep(image, data)) != "rgb":
        return "over 8 bits" if deep == BANDS else deep
    if image.has_transparency_data:
        return "alpha"
    return {"L": "gray", "1": "gray", "P": "palette"}.get(image.mode, image.mode.lower())
