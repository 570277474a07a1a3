"""A folder of real photographs, in the shapes and at the JPEG quality that ImageNet's have."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

# Debian's mate-backgrounds.
ORIGINALS = Path("/usr/share/backgrounds/mate/nature")
RATIOS = (4 / 3, 4 / 3, 3 / 2, 3 / 2, 3 / 4, 2 / 3, 1)


def photographs(root, count, longest=(500, 500)):
    """Each is another part of one of a dozen large photographs, which is its class."""
    originals = sorted(ORIGINALS.glob("*.jpg"))
    assert originals, "The photographs come from Debian's mate-backgrounds. Install it."
    for first, path in enumerate(originals):
        original, rng = Image.open(path).convert("RGB"), np.random.default_rng(first)
        (root / path.stem).mkdir(parents=True)
        for number in range(first, count, len(originals)):
            ratio, side = rng.choice(RATIOS), rng.integers(longest[0], longest[1] + 1)
            size = (side, round(side / ratio)) if ratio > 1 else (round(side * ratio), side)
            height = min(original.height, original.width / ratio) * rng.uniform(0.4, 0.99)
            left = rng.uniform(0, original.width - height * ratio)
            top = rng.uniform(0, original.height - height)
            box = (left, top, left + height * ratio, top + height)
            part = original.resize(size, Image.Resampling.BILINEAR, box)
            part.save(root / path.stem / f"{number:05d}.jpg", quality=96, subsampling=0)
    return root


if __name__ == "__main__":
    photographs(Path(sys.argv[1]), int(sys.argv[2]))
