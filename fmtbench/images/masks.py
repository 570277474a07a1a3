"""Laying a mask on its image, when either file says that it is to be turned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.images import arrays, codec
from fmtbench.images.colour import mask_ids
from fmtbench.images.headers import stored_size
from fmtbench.images.orientation import (
    STORED,
    UPRIGHT,
    drawn_on,
    orientation_of,
    undoing,
    upright,
    upright_size,
)

# In the units of a NIfTI file, which are nearly always millimetres.
_SAME_PLACE = 1e-2


def turned_mask(mask: Any, image: Any, given: str | None, where: str) -> Array | None:
    """The mask as it lies on the delivered image, or None if decoding gives that already.

    Each is the bytes of a file, or an array. `given` is what the mask was drawn on, if known.
    """
    as_decoded = STORED if arrays.is_nifti(image) else UPRIGHT
    if given == as_decoded:
        return None
    try:
        ways = dict(_ways(mask, image))
    except MemoryError:
        raise
    except Exception:  # Decoding reports it, with the cause.
        return None
    if not ways or np.array_equal(ways[STORED][0], ways[UPRIGHT][0]):
        return None
    fitting = [way for way, (_, fits) in ways.items() if fits]
    if not fitting and not arrays.is_nifti(image):
        return None  # It is of another size, which is reported as such.
    doubt = (
        f"{where} and its image differ in orientation, and their sizes do not tell how to pair them"
    )
    way = drawn_on(given, fitting, doubt)
    return None if way == as_decoded else ways[way][0]


def _ways(mask: Any, image: Any) -> Iterator[tuple[str, tuple[Array, bool]]]:
    """The mask, and whether it then fits, for each thing that it may have been drawn on."""
    if arrays.is_nifti(image):
        yield from _ways_of_volume(mask, image) if arrays.is_nifti(mask) else ()
        return
    *size, turn = stored_size(image)
    if turn != (own := stored_size(mask, "mask")[2]):
        shown, wanted = _ids(mask), upright_size(size[0], size[1], turn)
        for way, ids in ((STORED, upright(upright(shown, undoing(own)), turn)), (UPRIGHT, shown)):
            yield way, (ids, ids.shape[:2] == wanted)


def _ids(mask: Any) -> Array:
    """H x W, or H x W x D for several pages, turned by the mask's own orientation."""
    if not isinstance(mask, bytes):
        return np.asarray(mask)
    if codec.is_picture(mask) and not codec.is_beyond_pillow(mask):
        return pillow_ids(codec.open_image(mask))
    ids = codec.numbers_of(mask, "mask")
    return ids[..., 0] if ids.shape[2:] == (1,) else ids


def pillow_ids(mask: Image.Image) -> Array:
    """Upright, and in a dtype that holds them."""
    ids = mask_ids(
        mask, "uint16" if "16" in mask.mode else "int32" if mask.mode == "I" else "uint8"
    )
    return upright(ids, orientation_of(mask))


def _ways_of_volume(mask: bytes, image: bytes) -> Iterator[tuple[str, tuple[Array, bool]]]:
    """The image is never turned. Its affine and the mask's say how their axes correspond."""
    ours, theirs = arrays.nifti_header(mask)[0], arrays.nifti_header(image)[0]
    if not all(each["sform_code"] or each["qform_code"] for each in (ours, theirs)):
        return
    from nibabel import orientations

    axes: Any = orientations
    affine, wanted = ours.get_best_affine(), theirs.get_best_affine()
    turn = axes.io_orientation(np.linalg.inv(wanted) @ affine)
    if np.array_equal(turn, axes.io_orientation(np.eye(4))):
        return
    ids, size = arrays.load(mask, "mask"), theirs.get_data_shape()[:3]
    volume = np.atleast_3d(ids)
    turned = axes.apply_orientation(volume, turn)
    turned = turned[..., 0] if ids.ndim == 2 and turned.shape[2] == 1 else turned
    # A mask is often saved with a made-up affine, which puts it somewhere else than its image.
    placed = np.allclose(affine @ axes.inv_ornt_aff(turn, volume.shape), wanted, atol=_SAME_PLACE)
    yield STORED, (ids, ids.shape[:3] == size and not placed)
    yield UPRIGHT, (turned, turned.shape[:3] == size)
