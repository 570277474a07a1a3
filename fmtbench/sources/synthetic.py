"""Generated images that compress like photographs, so that no demo needs a download."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fmtbench.core.columns import Array
from fmtbench.core.resources import usable_cores

_SCENES = 12


@dataclass(frozen=True)
class Recipe:
    count: int
    height: int
    width: int
    quality: int = 90
    classes: int = 10
    seed: int = 0


def generate(recipe: Recipe, folder: Path) -> None:
    """Write JPEG files into a subfolder for each class. A class shows as a tint."""
    rng = np.random.default_rng(recipe.seed)
    side = max(512, 2 * max(recipe.height, recipe.width))
    scenes = [_scene(rng, side) for _ in range(_SCENES)]
    tints = rng.integers(0, 256, (recipe.classes, 3)).tolist()
    for label in range(min(recipe.classes, recipe.count)):
        (folder / f"class{label:02d}").mkdir(parents=True)

    def write(number: int) -> None:
        own = np.random.default_rng([recipe.seed, number])
        label = number % recipe.classes
        first, second = (_shot(own, scenes, recipe) for _ in range(2))
        tint = Image.new("RGB", first.size, tuple(tints[label]))
        picture = Image.blend(Image.blend(first, second, 0.25), tint, 0.2)
        picture.save(folder / f"class{label:02d}" / f"{number:07d}.jpg", quality=recipe.quality)

    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, recipe.count, 1024):
            list(pool.map(write, range(first, min(first + 1024, recipe.count))))


def _shot(rng: np.random.Generator, scenes: list[Image.Image], recipe: Recipe) -> Image.Image:
    scene = scenes[rng.integers(len(scenes))]
    left, top = rng.integers(0, (scene.width - recipe.width, scene.height - recipe.height)).tolist()
    return scene.crop((left, top, left + recipe.width, top + recipe.height))


def _scene(rng: np.random.Generator, side: int) -> Image.Image:
    """Overlapping shapes of all sizes under 1/f texture: the usual model of natural images."""
    canvas = Image.new("RGB", (side, side), (128, 128, 128))
    draw = ImageDraw.Draw(canvas)
    for radius in np.sort(3 / rng.uniform(0.0005, 1, side * side // 400) ** 0.6)[::-1]:
        x, y, stretch = *rng.uniform(0, side, 2), rng.uniform(0.4, 1.6)
        colour = np.clip(rng.uniform(20, 235) + rng.normal(0, 28, 3), 0, 255).astype(int)
        box = (x - radius * stretch, y - radius, x + radius * stretch, y + radius)
        draw.ellipse(box, tuple(colour.tolist()))
    pixels = np.asarray(canvas) + 36 * _texture(rng, side)[..., None]
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def _texture(rng: np.random.Generator, side: int) -> Array:
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    frequency[0, 0] = np.inf
    texture = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / frequency, (side, side))
    scaled: Array = texture / texture.std()
    return scaled
