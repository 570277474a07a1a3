"""What the examples share: tiny generated data, and a training loop."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

_scratch = tempfile.TemporaryDirectory()
WORK = Path(_scratch.name)


def draw_shapes(count=384):
    """Writes WORK/images/<class>/N.jpg, and the outline of each in WORK/masks/N.png."""
    rng = np.random.default_rng(0)
    for number in range(count):
        name, colour = [("red", "#d33"), ("green", "#3b3"), ("blue", "#35e")][number % 3]
        corner = rng.integers(0, 20, 2)
        mask = Image.new("L", (40, 40))
        ImageDraw.Draw(mask).ellipse([*corner, *(corner + rng.integers(12, 20, 2))], fill=1)
        image = Image.fromarray(rng.integers(60, 160, (40, 40, 3), dtype=np.uint8))
        image.paste(colour, mask=mask.point(lambda inside: 255 * inside))
        for picture, path in (
            (image, f"images/{name}/{number}.jpg"),
            (mask, f"masks/{number}.png"),
        ):
            (WORK / path).parent.mkdir(parents=True, exist_ok=True)
            picture.save(WORK / path)
    return WORK / "images"


def shapes_drawn():
    """The path of each image from WORK, its colour, and the box around its shape."""
    for path in sorted(draw_shapes().glob("*/*.jpg")):
        with Image.open(WORK / f"masks/{path.stem}.png") as mask:
            yield str(path.relative_to(WORK)), path.parent.name, mask.getbbox()


def small_network(outputs):
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, outputs))


def train(model, loader, loss_of, epochs):
    optimizer = torch.optim.Adam(model.to(loader.device).parameters(), lr=0.01)
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")
