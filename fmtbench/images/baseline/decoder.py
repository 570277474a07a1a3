"""The kernel, which goes through a file one row of MCUs at a time."""

from typing import Any

import numpy as np

from fmtbench.core.kernel import borrowing, inlined, kernel, shared
from fmtbench.images.baseline.header import Tables, read_header
from fmtbench.images.baseline.huffman import (
    CODE_BYTES,
    ENTRIES,
    ENTRY,
    PADDING,
    read_blocks,
    unstuff,
)
from fmtbench.images.baseline.pixels import RUN, block_to_levels, to_rgb, widen

# Each component's plane holds its latest rows, since colour is smoothed across rows of MCUs.
# Two more rows take the doubled colour. All have a margin at either end.
_ROWS, _MARGIN = 32, 2 * RUN
_ALL_ROWS = 3 * _ROWS + 2


@inlined
def _sampling(unit: Any) -> Any:
    """How many pixels share a colour, down and across."""
    return 2 if len(unit) == 6 else 1, 2 if len(unit) > 3 else 1


@inlined
def _start(planes: Any, component: Any, y: Any) -> Any:
    return (component * _ROWS + y % _ROWS) * (len(planes) // _ALL_ROWS) + _MARGIN


@borrowing
def _to_planes(
    blocks: Any, unit: Any, units: Any, steps: Any, row: Any, box: Any, planes: Any
) -> Any:
    """The MCUs of this row that the box needs. False if they are damaged."""
    (top, left, _, right), (down, across), stride = box, _sampling(unit), len(planes) // _ALL_ROWS
    if 8 * down * (row + 1) + down - 1 <= top:
        return True
    # Doubled colour needs a neighbour beyond the box.
    first = max(left - across + 1, 0) // (8 * across)
    stop, wild = min((right + across - 2) // (8 * across) + 1, units), np.uint64(0)
    for block in range(len(unit)):
        component, own = unit[block, 0], 64 * unit[block, 3]
        to, step = _start(planes, component, 8 * row), 8
        if not component:
            to, step = _start(planes, 0, 8 * (row * down + block // 2)) + block % 2 * 8, 8 * across
        for x in range(first, stop):
            at = 64 * (x * len(unit) + block)
            wild |= block_to_levels(blocks, at, steps, own, planes, to + x * step, stride)
    return not wild


@borrowing
def _to_pixels(planes: Any, unit: Any, y: Any, box: Any, out: Any) -> None:
    (_, left, _, right), (down, across), (height, width, _) = box, _sampling(unit), out.shape
    luma, cb, cr = _start(planes, 0, y), _start(planes, 1, y), _start(planes, 2, y)
    if across == 2:
        cb, cr = _start(planes, 3, 0), _start(planes, 3, 1)
        nearest, end = y // down, (width + 1) // 2
        next_one = min(max(nearest + y % 2 * 2 - 1, 0), (height - 1) // 2) if down == 2 else y
        for component, to in ((1, cb), (2, cr)):
            near, far = _start(planes, component, nearest), _start(planes, component, next_one)
            for at in (near, far):  # At the picture's edges, a value is its own neighbour.
                planes[at - 1], planes[at + end] = planes[at], planes[at + end - 1]
            for x in range(left // 2, (right + 1) // 2, RUN):
                widen(planes, near + x, far + x, down, to + 2 * x)
    for run in range(left, right, RUN):
        x = min(run, right - RUN)  # The last run overlaps the one before it.
        to_rgb(planes, luma + x, cb + x, cr + x, out, 3 * (y * width + x))


@shared
def _scan(stream: Any, tables: Any, unit: Any, box: Any, out: Any) -> Any:
    (y, _, bottom, _), (down, across), (height, width, _) = box, _sampling(unit), out.shape
    units, means = -(-width // (8 * across)), np.zeros(3, np.int64)
    blocks, bits = np.empty(64 * (units * len(unit) + 1), np.int16), 8 * (len(stream) - PADDING)
    planes = np.empty(_ALL_ROWS * (width // _MARGIN + 3) * _MARGIN, np.uint8)
    if len(unit) == 1:
        planes[_start(planes, 1, 0) :] = 128
    position = row = np.int64(0)
    while y < bottom:
        codes, entries = tables.codes, tables.entries
        position = read_blocks(stream, position, unit, units, codes, entries, means, blocks)
        if not 0 <= position <= bits:
            return False
        if not _to_planes(blocks, unit, units, tables.steps, row, box, planes):
            return False
        row += 1
        # The last line of pixels must wait for the colour below it.
        while y < min(bottom, 8 * down * row - (down - 1 if 8 * down * row < height else 0)):
            _to_pixels(planes, unit, y, box, out)
            y += 1
    # Bytes that are left over after the last row are a sign of damage.
    return 8 * down * row < height or position > bits - 8


@kernel("T:1 i8:1 i8 i8 i8 i8 T:4!")
def decode(data: Any, edges: Any, top: Any, left: Any, bottom: Any, right: Any, out: Any) -> Any:
    """The files between these `edges` into N x H x W x 3, where only the box need be right.

    False unless each is of that size, and is sound as far as the box reaches.
    """
    count, height, width, _ = out.shape
    if width < RUN or not (0 <= top < bottom <= height and 0 <= left < right <= width):
        return False
    left = min(left, max(right - RUN, 0))
    box = top, left, bottom, max(right, left + RUN)
    codes, entries = np.zeros((4, CODE_BYTES), np.uint8), np.empty((4, ENTRIES), ENTRY)
    tables = Tables(np.empty((4, 64), np.int16), codes, entries, np.empty((6, 4), np.int64))
    for number in range(count):
        file = data[edges[number] : edges[number + 1]]
        start, in_unit = read_header(file, height, width, tables)
        stream = np.empty(len(file) + PADDING, np.uint8)
        length = unstuff(file[start:], stream) if in_unit else -1
        stream, unit = stream[: length + PADDING], tables.unit[:in_unit]
        if length < 0 or not _scan(stream, tables, unit, box, out[number]):
            return False
    return True
