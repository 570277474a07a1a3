"""From the bits of a scan to the coefficients of its blocks.

Each look-up must wait for the one before it, so a table gives two coefficients where it can.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from fmtbench.core.kernel import borrowing, inlined
from fmtbench.core.simd import LONG, SHORT, Memory, Value, vectorised

_u = np.uint64
# A table is looked up by this many bits. Its singles come first, then its pairs, then a spare.
_WINDOW = 11
_PAIRS, _SPARE, ENTRIES = 1 << _WINDOW, 2 << _WINDOW, (2 << _WINDOW) + 1
# A code as a file gives it: how many words it has of each length, and then their symbols.
LENGTHS, CODE_BYTES = 16, 16 + 256
# It takes `bits` bits and moves on by `advance` coefficients, to one that is `value` plus those
# bits. A pair also has a first one on the way. The `known` bits choose it, and are 0 if none do.
ENTRY = np.dtype(
    [(name, "u1") for name in ("bits", "advance", "first_advance", "known")]
    + [("value", "i2"), ("first_value", "i2")]
)
_END_OF_BLOCK, _NOWHERE = 128, 255
# Where each coefficient lies in its block. As in libjpeg, a run that is too long ends at the last.
# What is written nowhere goes to the start of the next block, which is read afterwards.
_DIAGONALS = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[1 - sum(at) % 2]))
PLACES = np.array([8 * y + x for y, x in _DIAGONALS] + [63] * 64 + [64] * 128, np.uint8)
# A block takes at most 64 words of 16 bits with values of 15, and reading looks 16 bytes ahead.
_MOST_READ = 64 * 31 // 8 + 16
PADDING = _MOST_READ + 16
_RUN = 64


@vectorised
def _copy_run(data: Memory, at: Value, out: Memory, to: Value) -> Value:
    """Returns how many of its bytes come before the first 0xFF."""
    out.store(to, run := data.load(at, _RUN))
    return run.where("==", 0xFF).call("cttz.i64", LONG, ir.IntType(1)(0))


@vectorised
def _word(stream: Memory, at: Value) -> Value:
    return stream.load(at, 8).pick(range(7, -1, -1)).view(LONG)


@vectorised
def _clear(blocks: Memory, at: Value) -> None:
    blocks.store(at, (at * 0).repeated(SHORT, 64))


@borrowing
def unstuff(data: Any, stream: Any) -> Any:
    """Drops the zero after each 0xFF. Returns the length, or -1 unless the picture then ends."""
    at = length = np.int64(0)
    while at + 1 < len(data):
        if at + _RUN + 1 < len(data):
            plain = np.int64(_copy_run(data, at, stream, length))
            at, length = at + plain, length + plain
            if plain == _RUN:
                continue
        stream[length] = data[at]
        if data[at] == 0xFF:
            at += 1
            if data[at]:
                return length if data[at] == 0xD9 else -1
        at, length = at + 1, length + 1
    return -1


@inlined
def _describe(entry: Any, symbol: Any, length: Any, word: Any, is_positive: Any) -> None:
    """A word is followed by a value, which is negative if its first bit is 0."""
    zeros, size = symbol >> 4, symbol & 15
    entry.bits, entry.known = length + size, length + min(size, 1)
    entry.advance = zeros + 1 if size or zeros == 15 else _END_OF_BLOCK
    entry.value = -(word << size) - (0 if is_positive else (1 << size) - 1)
    entry.first_advance, entry.first_value = 1, 0


@borrowing
def fill_table(code: Any, table: Any, with_pairs: Any) -> Any:
    """False if the code is not a valid one."""
    word, filled, at = 0, 0, LENGTHS
    for length in range(1, LENGTHS + 1):
        if word + code[length - 1] >= 1 << length:
            return False
        for symbol in code[at : at + code[length - 1]]:
            if symbol > 15 and not with_pairs:
                return False
            for sign in range(2 if length <= _WINDOW else 0):
                _describe(table[_SPARE], symbol, length, word, sign)
                if length == _WINDOW and symbol & 15:
                    table[_SPARE].known = 0
                stop = (2 * word + sign + 1) << _WINDOW >> length + 1
                for place in range(filled, stop):
                    table[_u(place)] = table[_SPARE]
                filled = stop
            word += 1
        word, at = word << 1, at + code[length - 1]
    for place in range(filled, _PAIRS):
        table[_u(place)].known = 0
    for place in range(_PAIRS if with_pairs else 0):
        _pair(table, place)
    return True


@inlined
def _pair(table: Any, place: Any) -> None:
    first = table[_u(place)]
    table[_u(_PAIRS + place)] = first
    pair, room = table[_u(_PAIRS + place)], _WINDOW - first.bits
    if not first.known:
        pair.first_advance = _NOWHERE
    elif room > 0 and first.advance != _END_OF_BLOCK:
        second, taken = table[_u((place << first.bits) % _PAIRS)], place >> room
        if 0 < second.known <= room:
            pair.first_advance, pair.first_value = first.advance, first.value + taken
            pair.bits, pair.advance = first.bits + second.bits, first.advance + second.advance
            pair.value = second.value - (taken << second.bits)


@borrowing
def _search(code: Any, entry: Any, bits: Any) -> None:
    """For a word that is too long for the table. It stays unknown if the code has none such."""
    first, at, entry.known = 0, LENGTHS, 0
    for length in range(1, LENGTHS + 1):
        word, count = np.int64(bits >> _u(64 - length)), code[length - 1]
        if word - first < count:
            _describe(entry, code[at + word - first], length, word, bits << _u(length) >> _u(63))
            return
        first, at = first + count << 1, at + count


@inlined
def _single(code: Any, table: Any, bits: Any) -> Any:
    place = bits >> _u(64 - _WINDOW)
    if not table[place].known:
        place = _u(_SPARE)
        _search(code, table[place], bits)
    return table[place]


@inlined
def _value(entry: Any, bits: Any) -> Any:
    return entry.value + np.int64(bits >> _u(-np.int64(entry.bits) & 63))


@inlined
def _refilled(stream: Any, at: Any, bits: Any, count: Any) -> Any:
    """To 56 bits or more, with no branch."""
    return at + (63 - count >> 3), bits | _word(stream, at) >> _u(count), count | 56


@borrowing
def read_blocks(
    stream: Any, position: Any, unit: Any, units: Any, codes: Any, tables: Any, means: Any, out: Any
) -> Any:
    """Reads `units` MCUs from this bit on. Returns the bit that follows, or -1 if they are damaged.

    `unit` has a row for each block of an MCU: its component, and the numbers of its two tables.
    `means` has the last mean of each component. `out` has room for one block more.
    """
    at, bits, count = _refilled(stream, position >> 3, _u(0), 0)
    bits, count, start = bits << _u(position & 7), count - (position & 7), _u(0)
    for _ in range(units):
        for block in range(len(unit)):
            if at + _MOST_READ > len(stream):
                return -1
            component, dc, ac = _u(unit[block, 0]), _u(unit[block, 1]), _u(unit[block, 2])
            at, bits, count = _refilled(stream, at, bits, count)
            entry = _single(codes[dc], tables[dc], bits)
            if not entry.known:
                return -1
            _clear(out, start)
            means[component] += _value(entry, bits)
            out[start], last, table = means[component], 0, tables[ac]
            bits, count = bits << _u(entry.bits & 63), count - entry.bits
            while last < 63:
                entry = table[_u(_PAIRS) + (bits >> _u(64 - _WINDOW))]
                at, bits, count = _refilled(stream, at, bits, count)
                first = last + entry.first_advance
                if first >= 63:  # The second of a pair would belong to the next block.
                    entry, first = _single(codes[ac], table, bits), _NOWHERE
                    if not entry.known:
                        return -1
                last, value, taken = last + entry.advance, _value(entry, bits), entry.bits
                out[start + PLACES[_u(first)]] = entry.first_value
                out[start + PLACES[_u(last)]] = value
                bits, count = bits << _u(taken & 63), count - taken
            start += _u(64)
    return 8 * at - count
