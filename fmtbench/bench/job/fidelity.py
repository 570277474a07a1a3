"""What a way of storing costs in the pixels that the transform delivers."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from itertools import starmap

import numpy as np
import torch
from PIL import Image

from fmtbench.bench.job.steps import Steps
from fmtbench.bench.results.file import IDENTICAL, Fidelity
from fmtbench.dataset.base import Sample

# They are kept without loss in a run's results and its report, so they must be small.
_WORST_CROPS, _MOST_SHOWN, _GAP = 3, 64, 2


class Reference:
    """The transform's crops of the originals, one for each sample."""

    def __init__(self, steps: Steps, originals: Sequence[Sample]) -> None:
        self._steps, self._originals = steps, originals
        crops = [steps.picture(sample, seed) for seed, sample in enumerate(originals)]
        self._crops = [crop for crop in crops if crop is not None]
        # A transform with a generator of its own cannot be made to take the same crop twice.
        again = (steps.picture(sample, seed) for seed, sample in enumerate(originals[:4]))
        self._repeatable = len(self._crops) == len(originals) and all(
            one is not None and torch.equal(one, other)
            for one, other in zip(again, self._crops, strict=False)
        )

    def fidelity(self, stored: Sequence[Sample], shrunk: bool) -> Fidelity | None:
        """`shrunk` says that the stored pictures are the whole originals at another scale."""
        if not self._repeatable:
            return None

        def crops(seed: int, sample: Sample) -> list[torch.Tensor | None]:
            # One seed takes another crop of a smaller picture, which would count as a loss. At
            # the original's size it is the very same crop.
            ways = [sample, *([self._restored(sample, self._originals[seed])] if shrunk else [])]
            return [self._steps.picture(way, seed) for way in ways]

        return fidelity_of(self._crops, starmap(crops, enumerate(stored)), *self._range())

    def _range(self) -> tuple[torch.Tensor, torch.Tensor]:
        sample, name = self._originals[0], self._steps.image
        plain = (torch.full_like(sample[name], v) for v in (0, torch.iinfo(sample[name].dtype).max))
        extremes = [self._steps.picture(sample | {name: p}, n) for p in plain for n in range(4)]
        return range_of([each for each in (*self._crops, *extremes) if each is not None])

    def _restored(self, sample: Sample, original: Sample) -> Sample:
        name = self._steps.image
        size, image = original[name].shape[1:], sample[name]
        enlarged = torch.nn.functional.interpolate(
            image[None].float(), size, mode="bicubic", antialias=True
        )
        white = torch.iinfo(image.dtype).max
        return original | {name: enlarged[0].round().clamp(0, white).to(image.dtype)}


def range_of(pictures: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """What black becomes in each channel, and the way from there to white."""
    values = torch.cat([each[:, ::4, ::4].flatten(1) for each in pictures], 1).numpy()
    # Not the very ends, which an erasing step may fill with noise.
    black, white = torch.from_numpy(np.nanpercentile(values, [1, 99], axis=1)).float()
    return black.view(-1, 1, 1), (white - black).clamp(min=1e-6).view(-1, 1, 1)


def fidelity_of(
    originals: Sequence[torch.Tensor],
    stored: Iterable[Sequence[torch.Tensor | None]],
    black: torch.Tensor,
    span: torch.Tensor,
) -> Fidelity | None:
    """Each original crop is held against the closest of its stored ones."""
    errors, closest = list[float](), list[torch.Tensor]()
    for crop, ways in zip(originals, stored, strict=True):
        alike = [way for way in ways if way is not None and way.shape == crop.shape]
        if not (found := [float(((way - crop) / span).square().mean()) for way in alike]):
            return None
        errors.append(min(found))
        closest.append(alike[found.index(min(found))])
    worst = np.argsort(errors)[::-1][:_WORST_CROPS].tolist()
    worst = [at for at in worst if originals[at].shape == originals[worst[0]].shape]
    strip = _strip([(torch.stack([originals[at], closest[at]]) - black) / span for at in worst])
    return Fidelity(_psnr(float(np.mean(errors))), _psnr(max(errors)), strip * any(errors))


def _psnr(error: float) -> float:
    return min(IDENTICAL, -10 * math.log10(error)) if error else IDENTICAL


def _worst_place(pair: torch.Tensor) -> torch.Tensor:
    """Of an original and a stored crop, 2 x C x H x W: the part where they differ most."""
    height, width = (min(side, _MOST_SHOWN) for side in pair.shape[2:])
    errors = (pair[0] - pair[1]).square().mean(0, keepdim=True)
    means = torch.nn.functional.avg_pool2d(errors, (height, width), 8)[0]
    top, left = (8 * at for at in divmod(int(means.argmax()), means.shape[1]))
    return pair[..., top : top + height, left : left + width]


def _strip(pairs: list[torch.Tensor]) -> str:
    """As a PNG in base64, with the originals above."""
    places = (_worst_place(pair).expand(-1, 3, -1, -1) for pair in pairs)
    framed = [torch.nn.functional.pad(each, (0, _GAP, 0, _GAP), value=0.5) for each in places]
    sheet = torch.cat([*torch.cat(framed, 3)], 1)[:, :-_GAP, :-_GAP]
    pixels, stream = sheet.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0), io.BytesIO()
    Image.fromarray(pixels.numpy()).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
