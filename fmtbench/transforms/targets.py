"""Keeping masks and boxes on their objects under a transform that fmtbench did not write.

torchvision's v2 transforms are handed the targets. Any other is tried on a pattern, and refused if
it moves the pattern and leaves a target as it was.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core.errors import UsageError
from fmtbench.core.randomness import seeded_globals
from fmtbench.core.schema import Fields, name_of, object_names
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import kinds_of

# A flip at a probability of 0.1 shows in this many tries 999 times in 1,000.
_TRIES = 64


def targets_of(sample: Sample, fields: Fields, batched: bool = False) -> dict[str, str]:
    """The kind of each value that is drawn on the image: "mask" or "boxes"."""
    fields = fields or getattr(sample, "fields", {})
    kinds = kinds_of(sample, fields, batched) | {str(name_of("boxes", fields)): "boxes"}
    return {n: kind for n, kind in kinds.items() if kind in ("mask", "boxes") and n in sample}


def takes_targets(function: Any) -> bool:
    """Whether it is made of v2's own steps alone. Its Lambda would treat a mask as an image."""
    own = type(function).__module__.startswith("torchvision.transforms.v2.")
    inner = getattr(function, "transforms", ())
    return own and type(function).__name__ != "Lambda" and all(map(takes_targets, inner))


def with_targets(
    function: Callable[[Any], Any], sample: Sample, image: str, fields: Fields, batched: bool
) -> Sample:
    """A v2 transform on the image and its targets together. Boxes that it cuts away are dropped."""
    tv, fields = sys.modules["torchvision.tv_tensors"], fields or getattr(sample, "fields", {})
    picture, given = sample[image], dict[str, Any]()
    pillow = isinstance(picture, Image.Image)
    given[image], size = (
        (picture, picture.size[::-1]) if pillow else (tv.Image(picture), picture.shape[-2:])
    )
    labels, boxes = (str(name_of(kind, fields)) for kind in ("labels", "boxes"))
    for name, kind in targets_of(sample, fields, batched).items():
        if kind == "mask":
            given[name] = tv.Mask(sample[name])
        else:
            corners = torch.cat(sample[name]) if batched else sample[name]
            given[name] = tv.BoundingBoxes(corners, format="XYXY", canvas_size=tuple(size))
    others = [name for name in object_names(fields) if name in sample and name != boxes]
    if labels in sample and boxes in given and not batched:
        # Each object's place stands in for its label, to show which ones a step has dropped.
        given[labels] = torch.arange(len(sample[labels]))
    try:
        moved: Sample = function(given)
    except TypeError as error:
        raise UsageError(
            f"This v2 transform cannot move this sample's masks or boxes with its image: "
            f"{error} Use steps that can."
        ) from error
    moved = {n: v.as_subclass(torch.Tensor) if torch.is_tensor(v) else v for n, v in moved.items()}
    if (places := moved.get(labels)) is not None:
        moved |= {name: sample[name][places] for name in others}
    if boxes in moved:
        moved |= _objects_left(sample | moved, boxes, others, sample[boxes] if batched else None)
    return sample | moved


def _objects_left(values: Sample, boxes: str, others: list[str], before: Any) -> Sample:
    """`before` are a batch's boxes, which have since been joined end to end."""
    each = [values[boxes]] if before is None else values[boxes].split([*map(len, before)])
    kept = [(own[:, 2:] > own[:, :2]).all(1) for own in each]
    lists = {boxes: each} | {n: [values[n]] if before is None else values[n] for n in others}
    left = {n: [own[k] for own, k in zip(v, kept, strict=True)] for n, v in lists.items()}
    return {name: own[0] if before is None else own for name, own in left.items()}


def require_no_stray_move(
    step: Callable[[Sample], Any], name: str, sample: Sample, fields: Fields, batched: bool
) -> bool:
    """False if this sample has no image with targets, and so proves nothing."""
    targets, image = targets_of(sample, fields, batched), name_of("image", fields) or "image"
    targets = {n: kind for n, kind in targets.items() if kind == "mask" or len(sample[n])}
    if not targets or (pattern := _pattern_like(sample.get(image))) is None:
        return False
    with seeded_globals(np.random.default_rng(0)):
        _try(step, name, sample, image, [*targets], pattern)
    return True


def _try(
    step: Callable[[Sample], Any],
    name: str,
    sample: Sample,
    image: str,
    targets: list[str],
    pattern: Any,
) -> None:
    for _ in range(_TRIES):
        given = sample | {n: _cloned(sample[n]) for n in targets} | {image: _cloned(pattern)}
        before = dict(given)
        try:
            result = step(given)
        except UsageError:
            raise
        except Exception:  # It is made for real images, and the real call will tell.
            return
        if not isinstance(result, dict):
            return
        left = [n for n in targets if result.get(n) is before[n] and _same(before[n], sample[n])]
        if left and _has_moved(pattern, result.get(image)):
            raise UsageError(
                f"{name} moves the pixels of {image!r}, and leaves {left[0]!r} where it was. Use "
                "a step of fmtbench.transforms, or a torchvision v2 transform in Apply, or return "
                f"a new {left[0]!r} from a function of (sample, rng)."
            )


def _pattern_like(image: Any) -> Any:
    """Cells of two shades, which no change of colour turns into each other's shape."""
    if not isinstance(image, Image.Image | torch.Tensor) or min(_sides(image), default=0) < 4:
        return None
    height, width = _sides(image)
    cells = np.random.default_rng(0).random((height // 2 + 1, width // 2 + 1)) < 0.5
    shades = np.where(cells, 160, 48).astype(np.uint8).repeat(2, 0).repeat(2, 1)[:height, :width]
    if isinstance(image, Image.Image):
        return Image.fromarray(shades).convert(image.mode)
    scale = 1 / 255 if image.is_floating_point() else 257 if image.dtype == torch.uint16 else 1
    return (torch.from_numpy(shades.copy()).float() * scale).to(image).expand_as(image).clone()


def _sides(image: Any) -> tuple[int, ...]:
    return image.size[::-1] if isinstance(image, Image.Image) else tuple(image.shape[-2:])


def _plane(image: Any, sides: tuple[int, ...]) -> Any:
    """The first channel, wherever the channels are. None if it has other sides."""
    values = image.detach().float().cpu().numpy() if torch.is_tensor(image) else np.asarray(image)
    if values.shape[-2:] == sides:
        return values.reshape(-1, *sides)[0].astype(np.float32)
    return values[..., 0].astype(np.float32) if values.shape[:-1] == sides else None


def _has_moved(pattern: Any, result: Any) -> bool:
    """Unless the result matches the pattern, and better than it matches it shifted by a pixel."""
    if not isinstance(result, Image.Image | torch.Tensor | np.ndarray) or len(_sides(result)) < 2:
        return False
    sides = _sides(pattern)
    before, after = _plane(pattern, sides), _plane(result, sides)
    if after is None:
        return True
    if not (spread := after.std()) > 0:
        return False
    before, after = (before - before.mean()) / before.std(), (after - after.mean()) / spread
    shifts = [(0, 0), (1, 0), (-1, 0), (1, 1), (-1, 1)]
    still, *shifted = (abs((np.roll(before, *each) * after).mean()) for each in shifts)
    # Chance gives about 2 / sqrt(pixels), and erasing or a strong blur leaves little more.
    return bool(still < max(shifted) or still < min(0.5, 8 / after.size**0.5))


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_cloned, value)]
    return value.clone() if torch.is_tensor(value) else value.copy()


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list):
        return all(map(_same, one, other))
    return torch.equal(one, other) if torch.is_tensor(one) else np.array_equal(one, other)


class Watched:
    """A step of the user's, which is refused if it moves an image away from its mask or boxes."""

    def __init__(self, step: Callable[[Any, Any], Any], fields: Fields) -> None:
        self._step, self._fields, self._passed = step, fields, False

    def __call__(self, value: Any, context: Any) -> Any:
        if not self._passed and isinstance(value, dict):
            batched = not isinstance(context, np.random.Generator)
            trying = copy.deepcopy(context)
            name = str(getattr(self._step, "__name__", type(self._step).__name__))
            self._passed = require_no_stray_move(
                lambda sample: self._step(sample, trying), name, value, self._fields, batched
            )
        return self._step(value, context)
