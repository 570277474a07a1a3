"""JPEG files of the kinds that fmtbench's own decoder takes, and damage to them.

`python tests/jpegs.py COUNT` sets that many damaged files against libjpeg. Run it with
NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR, so that a step outside any array is an error.
"""

import io
import random
import sys

import numpy as np
from PIL import Image

from fmtbench.images import jpeg
from fmtbench.images.baseline import decoder


def encoded(pixels, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **options)
    return stream.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def any_jpeg(rng, size):
    """Smooth ones have few coefficients, and the others many, with long words and large values."""
    shape = size if rng.random() < 0.2 else (*size, 3)
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    smooth = np.asarray(Image.fromarray(noise[:3, :3]).resize(size[::-1]))
    pixels = rng.choice([noise, smooth, smooth // 2 + noise // 16, noise // 128 * 255])
    quality = rng.choice([1, 30, 75, 90, 96, 100])
    return encoded(
        pixels, quality=quality, subsampling=rng.randrange(3), optimize=rng.random() < 0.5
    )


def any_box(rng, size):
    """As a slice of rows and one of columns."""
    ends = (sorted(rng.sample(range(side + 1), 2)) for side in size)
    return tuple(
        slice(*rng.choice([pair, pair, (0, side)])) for pair, side in zip(ends, size, strict=True)
    )


def decoded(files, size, box=None):
    """N x the box, or None if the decoder declines."""
    rows, columns = box or (slice(0, size[0]), slice(0, size[1]))
    data, edges = np.frombuffer(b"".join(files), np.uint8), np.cumsum([0, *map(len, files)])
    out = np.zeros((len(files), *size, 3), np.uint8)
    took = decoder.decode(data, edges, rows.start, columns.start, rows.stop, columns.stop, out)
    return out[:, rows, columns] if took else None


def damaged(data, rng):
    data, scan = bytearray(data), data.rindex(b"\xff\xda")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(*rng.choice([(0, scan + 14), (scan, max(scan + 1, len(data)))]))
        change = rng.choice(
            [b"", b"\0", b"\xff", b"\xff\0" * 9, b"\xff\xd9", *[rng.randbytes(1)] * 5]
        )
        data[at : at + rng.choice([len(change)] * 9 + [1, 40, len(data)])] = change
    return bytes(data)


def main(count):
    rng, taken = random.Random(0), 0
    for number in range(count):
        if number % 20 == 0:
            sound = any_jpeg(rng, size := (rng.randint(1, 70), rng.randint(32, 140)))
        data, box = damaged(sound, rng), any_box(rng, size)
        # As in a loader, a header that libjpeg objects to leaves the file to Pillow.
        if (found := decoded([data], size, box)) is not None and jpeg.size_and_colours(data):
            taken += 1
            assert np.array_equal(found[0], by_pillow(data)[box]), number
    print(f"Took {taken} of {count} damaged files, and gave libjpeg's pixels for each.")
    assert 0 < taken < count


if __name__ == "__main__":
    main(int(sys.argv[1]))
