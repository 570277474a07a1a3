"""The segments before a scan."""

from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.kernel import borrowing, inlined
from fmtbench.images.baseline.huffman import CODE_BYTES, LENGTHS, PLACES, fill_table

_FRAME, _CODES, _SCAN, _STEPS, _ADOBE, _COMMENT = 0xC0, 0xC4, 0xDA, 0xDB, 0xEE, 0xFE
_YCBCR = 1


class Tables(NamedTuple):
    """What a header sets. Those of one file are kept for the next, which often has the same."""

    # 4 x 64: the steps by which coefficients were divided.
    steps: Any
    # Two Huffman codes for the blocks' means, two for the rest, and the look-up table of each.
    codes: Any
    entries: Any
    # For each block of an MCU: its component, and the numbers of its two codes and of its steps.
    unit: Any


@inlined
def _number(data: Any, at: Any) -> Any:
    return np.int64(data[at]) << 8 | data[at + 1]


@borrowing
def _read_steps(body: Any, steps: Any) -> Any:
    """Returns a bit for each table that it has set, or -1."""
    found = 0
    while len(body) > 64 and body[0] < len(steps):
        for at in range(64):
            steps[body[0], PLACES[at]] = body[1 + at]
        found, body = found | 16 << body[0], body[65:]
    return -1 if len(body) else found


@borrowing
def _read_codes(body: Any, codes: Any, entries: Any) -> Any:
    """As `_read_steps`."""
    found = 0
    while len(body) > LENGTHS and not body[0] & 0xEE:
        number, size, differs = body[0] >> 3 | body[0] & 1, LENGTHS, False
        for at in range(LENGTHS):
            size += body[1 + at]
        if not LENGTHS < size <= min(CODE_BYTES, len(body) - 1):
            return -1
        code, given = codes[number], body[1:]
        for at in range(size):
            differs, code[at] = differs | (code[at] != given[at]), given[at]
        if differs and not fill_table(code, entries[number], number > 1):
            return -1
        found, body = found | 1 << number, given[size:]
    return -1 if len(body) else found


@borrowing
def _read_unit(frame: Any, scan: Any, found: Any, unit: Any) -> Any:
    """Returns the number of its blocks, or 0. Only brightness may have more than one."""
    count = (len(frame) - 6) // 3
    if (count != 1 and count != 3) or len(frame) != 6 + 3 * count or len(scan) != 4 + 2 * count:
        return 0
    if frame[0] != 8 or frame[5] != count or scan[0] != count or _number(scan, len(scan) - 3) != 63:
        return 0
    blocks = 0
    for component in range(count):
        name, sampling = frame[6 + 3 * component], frame[7 + 3 * component]
        steps, codes = frame[8 + 3 * component], scan[2 + 2 * component]
        # Files name their components from 0 or from 1, unless those are red, green and blue.
        if name > 3 or name != frame[6] + component or name != scan[1 + 2 * component]:
            return 0
        if sampling != 0x11 and (component or (sampling != 0x21 and sampling != 0x22)):
            return 0
        dc, ac = codes >> 4, 2 + (codes & 1)
        if steps > 3 or codes & 0xEE or not found >> dc & found >> ac & found >> 4 + steps & 1:
            return 0
        for _ in range((sampling >> 4) * (sampling & 15) if count > 1 else 1):
            row, blocks = unit[blocks], blocks + 1
            row[0], row[1], row[2], row[3] = component, dc, ac, steps
    return 0 if scan[-1] else blocks


@borrowing
def read_header(data: Any, height: Any, width: Any, tables: Any) -> Any:
    """Returns where the scan's bits start and the number of blocks in an MCU, or zeros."""
    at, found, frame = 2, 0, data[:0]
    while found >= 0 and at + 4 <= len(data) and data[at] == 0xFF and _number(data, 0) == 0xFFD8:
        marker, end = data[at + 1], at + 2 + _number(data, at + 2)
        if not at + 4 <= end <= len(data):
            break
        body, at = data[at + 4 : end], end
        if marker == _STEPS:
            found |= _read_steps(body, tables.steps)
        elif marker == _CODES:
            found |= _read_codes(body, tables.codes, tables.entries)
        elif marker == _FRAME and not len(frame) and len(body) > 6:
            frame = body
        elif marker == _SCAN and len(frame):
            if (_number(frame, 1), _number(frame, 3)) != (height, width):
                break
            return end, _read_unit(frame, body, found, tables.unit)
        elif marker == _ADOBE:
            found |= 0 if len(body) >= 12 and body[11] == _YCBCR else -1
        elif marker >> 4 != 0xE and marker != _COMMENT:
            break
    return 0, 0
