"""The transform's program on one sample at a time, to time its steps and to look at its results."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from fmtbench.bench.job.job import Job, image_name, picture_in
from fmtbench.bench.results.crowding import own_clock
from fmtbench.bench.results.file import StepTime
from fmtbench.core.randomness import seeded_globals
from fmtbench.core.schema import Field, Fields
from fmtbench.dataset.base import Sample
from fmtbench.transforms.batching import Batching
from fmtbench.transforms.compose import Compose
from fmtbench.transforms.dice import OwnDice
from fmtbench.transforms.lazy import pillow_of
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.sample import SampleState


class Steps:
    def __init__(self, job: Job, fields: Fields) -> None:
        self.image, self._fields = str(image_name(fields)), fields
        transform: Any = job.transform.load() if job.transform else ()
        self._fused = Fused(transform) if job.takes_images else None
        self._program = Compose(() if self._fused else transform).compile(fields)

    def __call__(self, sample: Sample, seed: int) -> Any:
        """One seed gives one crop."""
        image, rng = sample[self.image].clone(), np.random.default_rng(seed)
        with seeded_globals(rng):
            if self._fused is not None:
                pixels = image.permute(1, 2, 0).numpy()
                return self._fused(pillow_of(pixels, self._fused.takes_lazy_images))
            state = SampleState(sample | {self.image: image}, self._fields, dice := OwnDice(rng))
            self._program.draw(state, dice)
            return state.sample(final=True)

    def picture(self, sample: Sample, seed: int) -> torch.Tensor | None:
        """The image that is delivered, as C x H x W floats, if the result holds one."""
        value = self(sample, seed)
        return picture_in(value.get(self.image, value) if isinstance(value, dict) else value)

    def times(self, samples: Sequence[Sample]) -> list[StepTime]:
        """Each step's mean on one core, by the median of three passes."""
        passes = []
        for _ in range(3):
            start, own = perf_counter(), own_clock()
            with Batching() as made:
                for seed, sample in enumerate(samples):
                    self(sample, seed)
            # Without the time for which another program had the core.
            share = min(1, (own_clock() - own) / (perf_counter() - start))
            made.seconds.update({name: share * seconds for name, seconds in made.seconds.items()})
            passes.append(made)
        # Steps that share a pass over the pixels in some samples are timed together in all.
        groups: list[list[str]] = []
        for names in (name.split(" + ") for name in made.seconds if name):
            joined = [group for group in groups if {*group} & {*names}]
            together = [*dict.fromkeys([*(name for group in joined for name in group), *names])]
            at = groups.index(joined[0]) if joined else len(groups)
            groups = [group for group in groups if group not in joined]
            groups.insert(at, together)

        def seconds(group: list[str]) -> float:
            each = ((t for n, t in p.seconds.items() if n.split(" + ")[0] in group) for p in passes)
            return median(map(sum, each)) / len(samples)

        return [StepTime(" + ".join(g), seconds(g), g[0] not in made.reasons) for g in groups]

    def ignores_scale(self, sample: Sample, side: int) -> bool:
        """Whether it keeps as much of a large picture as of a small one.

        On a ramp from dark to light, the spread of what is delivered tells how much was kept. A
        crop in pixels keeps a quarter as much of a ramp that is four times the size.
        """

        def spread(size: int) -> float:
            line = torch.linspace(32, 112, size)
            ramp = (line + line[:, None]).byte().expand(len(sample[self.image]), -1, -1)
            blank = {name: _blank(sample[name], f, size) for name, f in self._fields.items()}
            pictures = (self.picture(blank | {self.image: ramp}, seed) for seed in range(9))
            return median(0 if each is None else float(each[0].std()) for each in pictures)

        try:
            return spread(5 * side) > spread(5 * side // 4) / 2
        except Exception:  # It needs some objects, or larger pictures.
            return False


def _blank(value: Any, field: Field, side: int) -> Any:
    """What goes with a square picture that shows nothing."""
    if field.picture:
        return value.new_zeros((*value.shape[:-2], side, side))
    return value[:0] if field.listed else value
