"""As much of Protocol Buffers' wire format as `tf.train.Example` and Caffe's `Datum` need."""

from collections.abc import Iterator

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SIGN = 1 << 63


def varint(number: int) -> bytes:
    number, encoded = number % (2 * _SIGN), bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def number_field(tag: int, number: int) -> bytes:
    return varint(tag << 3 | _VARINT) + varint(number)


def heading(tag: int, length: int) -> bytes:
    """What comes before `length` bytes, or a message of that length."""
    return varint(tag << 3 | _SIZED) + varint(length)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return (number + _SIGN) % (2 * _SIGN) - _SIGN, at + place + 1
    raise ValueError("a number in a record is cut short")


def varints(data: memoryview) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = _read_varint(data, at)
        yield number


def message(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """The tag of each field, with its number or its bytes."""
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        tag, wire = key >> 3, key & 7
        if tag < 1 or wire not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise ValueError("a record is not a Protocol Buffers message")
        number, at = (_FIXED_BYTES[wire], at) if wire in _FIXED_BYTES else _read_varint(data, at)
        if wire == _VARINT:
            yield tag, number
            continue
        if not 0 <= number <= len(data) - at:
            raise ValueError("a value in a record is cut short")
        yield tag, data[at : at + number]
        at += number


def submessages(data: memoryview, wanted: int) -> list[memoryview]:
    return [value for tag, value in message(data) if tag == wanted and not isinstance(value, int)]
