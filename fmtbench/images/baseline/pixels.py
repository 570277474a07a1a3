"""From coefficients to RGB, with the very roundings that libjpeg makes by default."""

from fmtbench.core.simd import BYTE, INT, SHORT, Memory, Value, vectorised

# The pixels of a row that are made at once.
RUN = 32


def _fixed(factor: float, bits: int = 13) -> int:
    return round(factor * (1 << bits))


def _inverse(x: list[Value], shift: int, offset: int) -> list[Value]:
    """Loeffler, Ligtenberg and Moschytz's inverse DCT of eight values, in each lane."""
    both = (x[2] + x[6]) * _fixed(0.541196100)
    inner, outer = both - x[6] * _fixed(1.847759065), both + x[2] * _fixed(0.765366865)
    plus, minus = ((v << 13) + (2 * offset + 1 << shift - 1) for v in (x[0] + x[4], x[0] - x[4]))
    even = [plus + outer, minus + inner, minus - inner, plus - outer]
    every = (x[3] + x[7] + (x[1] + x[5])) * _fixed(1.175875602)
    x17, x35 = (x[1] + x[7]) * _fixed(0.899976223), (x[3] + x[5]) * _fixed(2.562915447)
    x37 = every - (x[3] + x[7]) * _fixed(1.961570560)
    x15 = every - (x[1] + x[5]) * _fixed(0.390180644)
    odd = [
        x[1] * _fixed(1.501321110) - x17 + x15,
        x[3] * _fixed(3.072711026) - x35 + x37,
        x[5] * _fixed(2.053119869) - x35 + x15,
        x[7] * _fixed(0.298631336) - x17 + x37,
    ]
    pairs = [*zip(even, odd, strict=True)]
    return [e + o >> shift for e, o in pairs] + [e - o >> shift for e, o in reversed(pairs)]


def _transposed(x: list[Value]) -> list[Value]:
    """In the three steps for which processors have instructions."""
    ones = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    twos = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    fours = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    x = [x[at].pick(places, x[at + 1]) for at in (0, 2, 4, 6) for places in ones]
    x = [x[at].pick(places, x[at + 2]) for at in (0, 1, 4, 5) for places in twos]
    return [x[at].pick(places, x[at + 4]) for places in fours for at in range(4)]


@vectorised
def block_to_levels(
    blocks: Memory, at: Value, steps: Memory, first: Value, out: Memory, to: Value, stride: Value
) -> Value:
    """Returns 0, unless damage has put levels so far out of range that decoders would differ."""
    rows = [(blocks.load(at + y, 8) * steps.load(first + y, 8)).to(INT) for y in range(0, 64, 8)]
    columns = _inverse(_transposed(_inverse(rows, 11, 0)), 18, 128)
    while len(columns) > 1:
        columns = [*map(Value.join, columns[::2], columns[1::2])]
    exact = columns[0].to(SHORT)
    levels = exact.clip(0, 255).to(BYTE).pick(8 * x + y for y in range(8) for x in range(8))
    for y in range(8):
        out.store(to + y * stride, levels.pick(range(8 * y, 8 * y + 8)))
    return (exact + 384 >> 10).where("!=", 0)


@vectorised
def widen(planes: Memory, near: Value, far: Value, down: Value, to: Value) -> None:
    """Doubles a run of colour. Each pixel is three parts of the nearest value to one of the next.

    So it is between the rows `near` and `far`, which are the same unless `down` is 2.
    """
    left, middle, right = (
        planes.load(near + x, RUN).to(SHORT) * 3 + planes.load(far + x, RUN).to(SHORT)
        for x in (-1, 0, 1)
    )
    even = middle * 3 + left + (down * 4).repeated(SHORT, RUN) >> 4
    odd = middle * 3 + right + (down * -1 + 9).repeated(SHORT, RUN) >> 4
    planes.store(to, (even + (odd << 8)).view(BYTE, 2 * RUN))


@vectorised
def to_rgb(planes: Memory, y: Value, cb: Value, cr: Value, out: Memory, to: Value) -> None:
    luma = planes.load(y, RUN).to(SHORT)
    blue, red = ((planes.load(at, RUN).to(SHORT) - 128).to(INT) for at in (cb, cr))
    green = blue * -_fixed(0.34414, 16) - red * _fixed(0.71414, 16)
    r, g, b = (
        (luma + (change + (1 << 15) >> 16).to(SHORT)).clip(0, 255).to(BYTE)
        for change in (red * _fixed(1.402, 16), green, blue * _fixed(1.772, 16))
    )
    out.store(to, r.join(g).pick((c * RUN + x for x in range(RUN) for c in range(3)), b.join(b)))
