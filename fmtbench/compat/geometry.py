"""Crops and resizes that round sizes and offsets as torchvision's do."""

from collections.abc import Sequence
from dataclasses import dataclass

from fmtbench.core.errors import UsageError
from fmtbench.images.geometry import Fill, View
from fmtbench.transforms import geometric
from fmtbench.transforms.geometric import Geometric


@dataclass
class Resize(Geometric):
    # Both sides, or the shorter one, or none, for the longer one to be `max_size`.
    size: Sequence[int]
    max_size: int | None
    interpolation: str

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        short, long = sorted((height, width))
        if len(self.size) == 1:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size and (long > self.max_size or not self.size):
            short, long = int(self.max_size * short / long), self.max_size
        size = (long, short) if width <= height else (short, long)
        if len(self.size) == 2:
            size = (self.size[0], self.size[1])
        if not min(size):
            raise UsageError(f"a {height}x{width} image would shrink to nothing")
        whole = (height, width)
        return View(whole, (0, 0, *whole), size, interpolation=self.interpolation, aligned=True)


@dataclass
class Pad(Geometric):
    # Top, bottom, left and right.
    margins: tuple[int, int, int, int]
    # A side that is then still under this gets the shortfall at each of its ends.
    least: tuple[int, int]
    fill: Fill

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        (top, bottom, left, right), whole = self.margins, (height, width)
        height, width = height + top + bottom, width + left + right
        down, across = max(0, self.least[0] - height), max(0, self.least[1] - width)
        canvas, corner = (height + 2 * down, width + 2 * across), (top + down, left + across)
        if canvas == whole:
            return View(whole, (0, 0, *whole), whole)
        return View(whole, (0, 0, *whole), whole, canvas, corner=corner, fill=self.fill)


@dataclass
class RandomCrop(Geometric):
    size: tuple[int, int]
    draws = 2

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        if height < self.size[0] or width < self.size[1]:
            raise UsageError(f"a crop of {self.size} is larger than the image, {(height, width)}")
        box = geometric.placed_at_random(uniforms, height, width, self.size)
        return View((height, width), box, self.size)


@dataclass
class RandomResizedCrop(geometric.RandomResizedCrop):
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: str
