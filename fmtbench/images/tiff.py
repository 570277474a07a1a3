"""What Pillow would leave out of a TIFF file, or misread. Telling that needs no tifffile."""

import io

from PIL import TiffImagePlugin as tags

from fmtbench.images.orientation import meant

# By photometric interpretation: RGB, CMYK, YCbCr and Lab. The others have one sample.
_COLOURS = {2: 3, 5: 4, 6: 3, 8: 3}
_SUBFILE_TYPE, _DEPTH, _ALPHA = 254, 32997, (1, 2)
# A reduced copy, or a mask of the valid pixels as GDAL writes.
_NO_PAGE = 1 | 4
_MOST_TILE_VALUES = 1 << 26
_BELOW, _MOST_OVERVIEWS, _ORIENTATION = 330, 64, 274
_PAGES = "more pages than one picture"


def _first_page(data: bytes) -> tuple[tags.ImageFileDirectory_v2, io.BytesIO]:
    stream, big = io.BytesIO(data), b"+" in data[2:4]
    # Pillow knows a BigTIFF by its third byte, which is right for one byte order only.
    page = tags.ImageFileDirectory_v2(b"II+\0" + data[4:16] if big else data[:8], data[:2])
    stream.seek(page.next)
    page.load(stream)
    return page, stream


def orientation(data: bytes) -> int:
    return meant(_first_page(data)[0].get(_ORIENTATION))


def require_tiles(width: int, height: int, values: int, samples: int) -> None:
    """A decoder makes room for a whole tile, however small the picture of `values` numbers is."""
    if width * height * samples > max(_MOST_TILE_VALUES, 4 * values):
        raise ValueError(f"its tiles of {width:,} x {height:,} are past the limit for its size")


def check_tiles(data: bytes) -> None:
    page = _first_page(data)[0]
    sides = (
        tags.TILEWIDTH,
        tags.TILELENGTH,
        tags.IMAGEWIDTH,
        tags.IMAGELENGTH,
        tags.SAMPLESPERPIXEL,
    )
    across, down, width, height, samples = (int(page.get(tag, 1)) for tag in sides)
    require_tiles(across, down, width * height * samples, samples)


def _is_misread(page: tags.ImageFileDirectory_v2) -> bool:
    """Pillow opens these with no complaint, and gives other values than they hold."""
    bits, kind = page.get(tags.BITSPERSAMPLE, (1,))[0], page.get(tags.SAMPLEFORMAT, (1,))[0]
    if bits <= 8:
        return bool(kind != 1)
    planes = page.get(tags.PLANAR_CONFIGURATION) == 2 and page.get(tags.SAMPLESPERPIXEL, 1) > 1
    swapped = page.prefix == b"MM" and page.get(tags.COMPRESSION, 1) != 1 and kind != 1
    inverted = page.get(tags.PHOTOMETRIC_INTERPRETATION) == 0
    return bool(planes or swapped or inverted or (bits, kind) == (32, 1))


def beyond_one_picture(data: bytes) -> str | None:
    """What it has beside one ordinary picture and its alpha, if anything."""
    if data.startswith(b"MM\0+"):
        return "the layout of a big-endian BigTIFF"
    page, stream = _first_page(data)
    if _is_misread(page):
        return "values that Pillow would misread"
    colours = _COLOURS.get(page.get(tags.PHOTOMETRIC_INTERPRETATION, 1), 1)
    extra = page.get(tags.SAMPLESPERPIXEL, colours) - colours
    if extra > 1 or (extra == 1 and page.get(tags.EXTRASAMPLES, _ALPHA)[0] not in _ALPHA):
        return "more bands than one picture"
    # ImageJ and tifffile may describe one page, and have the others follow its values.
    description = str(page.get(tags.IMAGEDESCRIPTION, ""))
    stack = description.startswith("ImageJ") and "\nimages=" in description
    if stack and "\nimages=1\n" not in description:
        return _PAGES
    if page.get(_DEPTH, 1) != 1 or '"truncated": true' in description:
        return _PAGES
    # Further pages follow the first, or hang below a page.
    waiting, seen = set[int](), {0}
    for _ in range(_MOST_OVERVIEWS):
        below = page.get(_BELOW, ())
        waiting |= {page.next, *(below if isinstance(below, tuple) else [below])} - seen
        if not waiting:
            return None
        seen.add(stream.seek(waiting.pop()))
        page.load(stream)
        if not page.get(_SUBFILE_TYPE, 0) & _NO_PAGE:
            break
    return _PAGES
