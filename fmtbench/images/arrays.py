"""Files whose numbers are kept as they are: TIFF of any bands and pages, NIfTI, .npy and .npz.

Each reader gives a shape from the file's header, so that a size beyond the limit is refused before
anything is decompressed.
"""

import gzip
import io
import math
import re
import struct
import zipfile
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError
from fmtbench.images.orientation import meant, upright, upright_size
from fmtbench.images.tiff import require_tiles

MAX_BYTES = 1 << 30
MAX_PAGES = 65_536
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NPZ, _GZIP = b"PK\x03\x04", b"\x1f\x8b"
_IMAGE_MEMBER = re.compile(r"images?|imgs?|data|x|vol(umes?)?", re.IGNORECASE)
_MASK_MEMBER = re.compile(r"masks?|seg(mentation)?|labels?|gt|y", re.IGNORECASE)


class Contents(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]


def is_container(data: bytes) -> bool:
    """Whether it is a NIfTI or .npz file, which no image library opens."""
    return data.startswith((NPZ, _GZIP)) or _nifti_version(data) > 0


def is_nifti(data: object) -> bool:
    return isinstance(data, bytes) and is_container(data) and not data.startswith(NPZ)


def _nifti_version(head: bytes) -> int:
    """A header begins with its own size, in either byte order."""
    if head[:4] in (b"\x5c\x01\0\0", b"\0\0\x01\x5c") and head[344:348] == b"n+1\0":
        return 1
    return 2 * (head[:4] in (b"\x1c\x02\0\0", b"\0\0\x02\x1c") and head[4:8] == b"n+2\0")


def contents(data: bytes, field: str) -> Contents:
    """A TIFF is H x W x C, and upright. `field` picks one of the arrays of a .npz file."""
    if data.startswith(TIFF):
        found = _tiff(data)
    else:
        found = _npz(data, field) if data.startswith(NPZ) else _nifti(data)
    require_numbers(found.dtype)
    return found


def load(data: bytes, field: str) -> Array:
    found = contents(data, field)
    if math.prod(found.shape) * found.dtype.itemsize > MAX_BYTES:
        raise ValueError("its values take more than the limit of 1 GiB")
    return found.load().astype(found.dtype.newbyteorder("="), order="C", copy=False)


def require_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype}, not numbers")


def _library(name: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {name}. Install fmtbench with its extra: .[{extra}]"
        ) from error


def deep_colour(data: bytes) -> Array:
    """H x W x C of a picture with more than 8 bits of colour, of which Pillow keeps only 8."""
    if data.startswith(b"P"):
        raise ValueError("it is a PPM file of over 8 bits; save it as PNG, or pass --mode rgb")
    library = _library("imagecodecs", "tiff", "Keeping 16-bit colour, which --mode rgb does not,")
    decode = library.png_decode if data.startswith(b"\x89PNG") else library.jpeg2k_decode
    return np.atleast_3d(decode(data))


def _tiff(data: bytes) -> Contents:
    """The bands of every page in turn. Overviews, and masks of what is valid, are passed over."""
    tifffile = _library("tifffile", "tiff", "Keeping the values, bands and pages of a TIFF file")
    # By pages, since the series of an OME-TIFF may name other files.
    file, pages = tifffile.TiffFile(io.BytesIO(data)), []
    for number, page in enumerate(file.pages):
        if number == MAX_PAGES:
            raise ValueError(f"it has more than the limit of {MAX_PAGES:,} pages")
        page = page.aspage()
        pages += [page, *(each.aspage() for each in islice(page.pages or (), MAX_PAGES))]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    # tifffile only logs that the chain of pages is broken, and gives those before the break.
    end = file.pages.next_page_offset
    if not pages or struct.unpack_from(file.tiff.offsetformat, data, end)[0]:
        raise ValueError("it is truncated, or its list of pages is damaged")
    first, repeats = pages[0], 1
    if len({(page.shaped[2:4], page.dtype) for page in pages}) > 1:
        raise ValueError("its pages differ in size or type; save each kind in a file of its own")
    for page in pages:
        require_tiles(
            page.tilewidth, page.tilelength * page.tiledepth, page.size, page.samplesperpixel
        )
    if first.dtype is None:
        raise ValueError("its samples are of a type that tifffile cannot read")
    if len(pages) == 1 and (first.is_imagej or first.is_shaped):
        # These may describe one page, and have the others follow its values.
        repeats = max(1, file.series[0].size // first.size)
    # Where those are missing, it falls back to the pages that it has found.
    stated = (file.imagej_metadata or {}).get("images", 1)
    ends = (map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)) for page in pages)
    if stated > repeats * len(pages) * first.samplesperpixel or max(chain(*ends)) > len(data):
        raise ValueError("it is truncated")
    # A page is shaped as planes, depth, height, width and interleaved samples.
    sides, turn = first.shaped[2:4], meant(first.tags.valueof("Orientation"))
    bands = repeats * sum(page.size for page in pages) // math.prod(sides)

    def bands_last() -> Array:
        read = [file.series[0]] if repeats > 1 else pages
        blocks = (
            each.asarray(maxworkers=1).reshape(-1, *page.shaped[2:]).transpose(1, 2, 0, 3)
            for each, page in zip(read, pages, strict=True)
        )
        return upright(np.concatenate([block.reshape(*sides, -1) for block in blocks], 2), turn)

    return Contents((*upright_size(sides[0], sides[1], turn), bands), first.dtype, bands_last)


def nifti_header(data: bytes) -> tuple[Any, BinaryIO]:
    """With the stream of the whole file."""
    nibabel = _library("nibabel", "nifti", "Reading a NIfTI file")
    stream: Any = io.BytesIO(data)
    stream = gzip.GzipFile(fileobj=stream) if data.startswith(_GZIP) else stream
    head = stream.read(540)
    if not (version := _nifti_version(head)):
        raise ValueError("it is not an image of a known type")
    kind = nibabel.Nifti2Header if version == 2 else nibabel.Nifti1Header
    # The header alone, without its extensions, which may claim any size.
    header = kind(head[: kind.sizeof_hdr], check=False)
    if not 0 <= header.get_data_offset() <= MAX_BYTES or min(header.get_data_shape()) < 1:
        raise ValueError("its header is damaged")
    return header, stream


def _nifti(data: bytes) -> Contents:
    header, stream = nifti_header(data)
    values = import_module("nibabel.arrayproxy").ArrayProxy(stream, header, mmap=False)
    scaled = (values.slope, values.inter) != (1, 0)

    def whole() -> Array:
        array = np.asarray(values)
        stream.read(1 << 20)  # gzip checks its sum only at the end.
        return array

    return Contents(values.shape, np.dtype("float64") if scaled else values.dtype, whole)


def array_header(stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Of a .npy file: its shape, whether it is in Fortran's order, and its dtype."""
    npy = np.lib.format
    first_version = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)


def numbers_header(stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    shape, fortran, dtype = array_header(stream)
    require_numbers(dtype)
    return shape, fortran, dtype


@lru_cache(4096)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """numpy takes longer to parse a header than a photograph takes to crop."""
    return numbers_header(io.BytesIO(header))


def npy_view(data: bytes) -> Array:
    """A view of a .npy file's bytes, where their order allows."""
    width = 2 if data[6:7] == b"\x01" else 4
    start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
    shape, fortran, dtype = _parsed(bytes(data[:start]))
    # np.load would allocate whatever the header claims before finding the file too short.
    if math.prod(shape) * dtype.itemsize > len(data) - start:
        raise ValueError("the file is truncated")
    flat = np.frombuffer(data, dtype, math.prod(shape), start)
    array = flat.reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C", copy=not flat.flags.aligned)


def npz_members(data: bytes) -> dict[str, Contents]:
    """By the name of each one's field: `image`, `mask`, or else the array's own."""
    archive = zipfile.ZipFile(io.BytesIO(data))

    def member(info: zipfile.ZipInfo) -> Contents:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed as numpy does not")
        shape, _, dtype = array_header(archive.open(info))  # type: ignore[arg-type]
        read = np.lib.format.read_array
        return Contents(shape, dtype, lambda: read(archive.open(info), allow_pickle=False))

    found = {info.filename.removesuffix(".npy"): member(info) for info in archive.infolist()}
    named = (name for name in ("image", *found) if name in found and _IMAGE_MEMBER.fullmatch(name))
    main = next(named, None) or max(found, key=lambda name: math.prod(found[name].shape))
    fields = {"image": found.pop(main)}
    masks = (n for n, each in found.items() if _MASK_MEMBER.fullmatch(n) and len(each.shape) > 1)
    if "mask" not in found and (mask := next(masks, None)):
        fields["mask"] = found.pop(mask)
    return fields | found


def _npz(data: bytes, field: str) -> Contents:
    members = npz_members(data)
    if field in members:
        return members[field]
    if len(members) > 1:
        raise ValueError(f"it has the arrays {', '.join(members)}, and no {field!r}")
    return members["image"]
