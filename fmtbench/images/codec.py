"""From the bytes of a file to an array, and back. The type of a file comes from its content."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, UsageError, cause
from fmtbench.core.schema import BANDS, LOSSLESS, MODES, PILLOW, Field
from fmtbench.images import arrays, jpeg, tiff
from fmtbench.images.colour import bands_of, has_deep_colour, image_pixels, mask_ids, require_kept
from fmtbench.images.geometry import View, fitted
from fmtbench.images.orientation import orientation_of, upright, upright_size

# Pillow opens more, but some of its plugins hand the file to other programs.
FILE_TYPES = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")
MAX_PIXELS = 178_956_970  # Pillow's own limit
JPEG_QUALITY = 90
_JPEG, _NPY = jpeg.SIGNATURE, b"\x93NUMPY"
_PICTURE = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|BM....\0{4}..\0\0"
    rb"|II[*+]\0|MM\0[*+]|P[1-6]\s+[\d#]+[\d\s]|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)

# Chooses what to keep of a picture, given its upright height and width.
Framing = Callable[[int, int], View]


class DecodeError(Error):
    """Carries the cause alone. The caller knows the file."""


def decode(
    data: bytes,
    field: Field,
    framing: Framing | None = None,
    fast: bool = True,
    out: Array | None = None,
    strict: bool = True,
) -> Array:
    """The value of `field` in these bytes, which may be a view of them, or may be `out`.

    `fast` changes the JPEG decoder and never the pixels. `strict` refuses a TIFF that Pillow
    would misread, or of which it would lose pages or bands.
    """
    if field.resize is not None:
        # As if it had been stored at its size, so that every encoding gives the same pixels.
        stored = _decode(data, field, own_framing(field), fast, None if framing else out, strict)
        return frame(stored, field, framing, out)
    return _decode(data, field, framing, fast, out, strict)


def own_framing(field: Field) -> Framing | None:
    return partial(fitted, field.resize) if field.resize else None


def _decode(
    data: bytes, field: Field, framing: Framing | None, fast: bool, out: Array | None, strict: bool
) -> Array:
    try:
        if is_array(data):
            return adopt(arrays.npy_view(data), field, framing, out)
        data = bytes(data)
        # Whether gray16 would lose a JPEG's colour is checked on Pillow's way.
        unchecked = field.rule == LOSSLESS and field.mode != "rgb"
        if fast and field.mode in MODES and data.startswith(_JPEG) and not unchecked:
            pixels = _decode_jpeg(data, field, framing, out)
            if pixels is not None:
                return pixels
        if field.mode == BANDS or (strict and not field.mode and is_beyond_pillow(data)):
            return adopt(_unchanged(data, field), field, framing, out)
        strict = strict and field.rule != PILLOW
        if strict and data.startswith(arrays.TIFF) and (more := tiff.beyond_one_picture(data)):
            raise ValueError(f"it has {more}; pass --mode bands to keep all its values")
        return _decode_with_pillow(data, field, framing, out)
    except UsageError:  # A library is missing, which is no fault of the file.
        raise
    except Exception as error:  # Decoders raise nearly anything on damaged input.
        raise failure(data, error) from error


def failure(data: bytes, error: Exception) -> DecodeError:
    if not isinstance(error, UnidentifiedImageError):
        return DecodeError(cause(error))
    if data.startswith(arrays.TIFF):
        return DecodeError("it is a TIFF that Pillow cannot open; --mode bands reads more kinds")
    return DecodeError("it is not an image of a known type" if data else "the file is empty")


def is_beyond_pillow(data: bytes) -> bool:
    """Whether it is a NIfTI or .npz file, or a TIFF that Pillow would not read whole and right."""
    if not data.startswith(arrays.TIFF):
        return arrays.is_container(data)
    with suppress(Exception):
        return bool(tiff.beyond_one_picture(data)) or not open_image(data)
    return True


def numbers_of(data: bytes, name: str) -> Array:
    """A file's numbers as they are, for the field of this name. A picture is H x W x C, upright."""
    if is_array(data):
        return arrays.npy_view(data)
    if data.startswith(arrays.TIFF) or arrays.is_container(data):
        return arrays.load(data, name)
    image = open_image(data)
    deep = arrays.deep_colour(data) if has_deep_colour(image, data) else None
    if deep is not None and b"eXIf" in data:
        image.load()  # The block may lie behind the pixels.
    return upright(bands_of(image) if deep is None else deep, orientation_of(image))


def _unchanged(data: bytes, field: Field) -> Array:
    """A file's numbers, in the dtype of `field` if that changes none of them."""
    array = numbers_of(data, field.name)
    if data.startswith(arrays.TIFF) and not field.mode:
        array = array[..., 0] if array.shape[2] == 1 else array.transpose(2, 0, 1)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(field.dtype, copy=False)
    return cast if cast is array or np.array_equal(cast, array, equal_nan=True) else array


def portable(data: bytes, field: Field) -> bytes:
    """A file as the encoding `original` keeps it: itself, or .npy if Pillow could not open it."""
    if field.mode or not is_beyond_pillow(data):
        return data
    return encode(adopt(_unchanged(data, field), field), "raw")


def layout_of(data: bytes, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a file's numbers as they are, for the field of this name."""
    try:
        if data.startswith(arrays.TIFF) or arrays.is_container(data):
            return arrays.contents(data, name)[:2]
        array = numbers_of(data, name)
        return array.shape, array.dtype
    except UsageError:
        raise
    except Exception as error:
        raise failure(data, error) from error


def adopt(
    array: Array, field: Field, framing: Framing | None = None, out: Array | None = None
) -> Array:
    """The value of `field` in an array that is laid out as fmtbench stores it."""
    if field.mode == BANDS:
        array = array[..., None] if array.ndim == 2 else array
    elif field.mode is not None and (array.dtype, array.shape[2:]) != (
        np.dtype(field.dtype),
        (MODES[field.mode][1],),
    ):
        try:
            image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        except (TypeError, ValueError) as error:
            raise DecodeError(f"{array.dtype} of shape {array.shape} is not an image") from error
        try:
            array = _in_mode(image, b"", field)
        except ValueError as error:
            raise DecodeError(str(error)) from error
    if field.kind == "mask" and np.can_cast(array.dtype, field.dtype):
        array = array.astype(field.dtype, copy=False)
    if array.dtype != field.dtype or (field.picture and array.ndim != (3 if field.mode else 2)):
        raise DecodeError(f"it holds {array.dtype} of shape {array.shape}, unlike the others")
    return frame(array, field, framing, out)


def frame(value: Array, field: Field, framing: Framing | None, out: Array | None = None) -> Array:
    if framing is None or not field.picture:
        return value
    return framing(*value.shape[:2]).apply(value, nearest=field.kind == "mask", out=out)


def open_image(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FILE_TYPES)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    if image.format == "TIFF":
        tiff.check_tiles(data)
    return image


def is_picture(data: bytes) -> bool:
    return _PICTURE.match(data) is not None


def is_array(data: bytes) -> bool:
    return data[: len(_NPY)] == _NPY


def _view(framing: Framing | None, height: int, width: int, orientation: int) -> View | None:
    return framing(*upright_size(height, width, orientation)) if framing else None


def _turn(image: Image.Image, field: Field) -> int:
    return 1 if field.rule == PILLOW else orientation_of(image)


def _in_mode(image: Image.Image, data: bytes, field: Field) -> Array:
    if field.rule == PILLOW:
        return np.asarray(image.convert("RGB"))
    if field.rule == LOSSLESS:
        require_kept(image, data, str(field.mode))
    return image_pixels(image, str(field.mode))


def jpeg_size(data: bytes, field: Field) -> tuple[int, int] | None:
    """The height and the width that decoding will give, if it is an ordinary JPEG."""
    found = jpeg.size_and_colours(data) if data[:3] == _JPEG else None
    try:
        turn = _turn(open_image(data), field) if found and jpeg.has_exif(data) else 1
    except Exception:  # Decoding reports it, with the cause.
        return None
    return upright_size(found[0], found[1], turn) if found else None


def is_plain_jpeg(data: bytes, field: Field) -> bool:
    """Whether a file for which `jpeg_size` has an answer needs nothing but decoding to RGB."""
    if field.mode != "rgb" or not jpeg.is_whole_baseline(data):
        return False
    return field.rule == PILLOW or not jpeg.has_exif(data) or orientation_of(open_image(data)) == 1


def _decode_jpeg(
    data: bytes, field: Field, framing: Framing | None, out: Array | None
) -> Array | None:
    """None leaves the file to Pillow."""
    found = jpeg.size_and_colours(data)
    if found is None or found[0] * found[1] > MAX_PIXELS:
        return None
    height, width, _ = found
    orientation = _turn(open_image(data), field) if jpeg.has_exif(data) else 1
    view = _view(framing, height, width, orientation)
    box = view.box if view and orientation == 1 else (0, 0, height, width)
    pixels = jpeg.decode_box(data, (height, width), box, view.reduction if view else 1)
    if pixels is None:
        return None
    if field.mode != "rgb":
        pixels = image_pixels(Image.fromarray(pixels), str(field.mode))
    pixels = upright(pixels, orientation)
    return view.apply(pixels, out=out) if view else pixels


def _decode_with_pillow(
    data: bytes, field: Field, framing: Framing | None, out: Array | None
) -> Array:
    image, view = open_image(data), None
    if field.mode is None:
        pixels = mask_ids(image, field.dtype)
    else:
        if data.startswith(_JPEG):
            view = _view(framing, image.height, image.width, _turn(image, field))
        if view and view.reduction > 1:
            image.draft(None, (image.width // view.reduction, image.height // view.reduction))
        pixels = _in_mode(image, data, field)
    # Only now: a PNG may keep its EXIF block behind its pixels.
    pixels = upright(pixels, _turn(image, field))
    return view.apply(pixels, out=out) if view else frame(pixels, field, framing, out)


def load_array(data: bytes) -> Array:
    return arrays.npy_view(data).copy()


def encode(value: Array, encoding: str, quality: int | None = None) -> bytes:
    """As "jpeg" of this quality, as "png", or else as a .npy file."""
    value = np.require(value, requirements="C")
    if encoding == "jpeg":
        gray = value.shape[2] == 1
        colours, subsampling = ("GRAY", "Gray") if gray else ("RGB", "420")
        return bytes(simplejpeg.encode_jpeg(value, quality or JPEG_QUALITY, colours, subsampling))
    if encoding == "png":
        return png_of(value)
    stream = io.BytesIO()
    np.save(stream, value, allow_pickle=False)
    return stream.getvalue()


def png_of(value: Array, orientation: int = 1) -> bytes:
    stream, exif = io.BytesIO(), Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation} if orientation != 1 else {})
    image = Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    image.save(stream, "PNG", compress_level=3, exif=exif)
    return stream.getvalue()


def suffix_of(data: bytes) -> str:
    """The usual file name extension for this content."""
    for magic, suffix in ((_JPEG, "jpg"), (b"\x89PNG", "png"), (_NPY, "npy")):
        if data.startswith(magic):
            return suffix
    name = str(open_image(data).format).lower()
    return {"jpeg2000": "jp2"}.get(name, name)
