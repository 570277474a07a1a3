"""The transform on one sample at a time, as the loaders run it, to time it and to look at it."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from fmtbench.bench.job.job import Job, image_name, tensors_in
from fmtbench.bench.results.file import StepTime
from fmtbench.compat.recognition import stages_of
from fmtbench.compat.stages import PILLOW, Pixels, as_object
from fmtbench.core.randomness import seeded_globals
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Sample
from fmtbench.loading.job import knowing_fields
from fmtbench.transforms.compose import Compose, Transform, checked
from fmtbench.transforms.normalize import ToFloat


class _Step(NamedTuple):
    name: str
    # Whether fmtbench has a fast way to do it.
    fused: bool
    call: Callable[[Any, np.random.Generator], Any]


class Steps:
    def __init__(self, job: Job, fields: Fields) -> None:
        self.image, self._takes_images = str(image_name(fields)), job.takes_images
        transform: Any = job.transform.load() if job.transform else ()
        if job.takes_images:
            self._steps = [
                _Step(" + ".join(map(_name, stage.steps)), bool(stage.forms), stage)
                for stage in stages_of(transform)
            ]
        else:
            self._steps = [
                _Step(_name(step), is_builtin(step), self._of_loader(step, fields))
                for step in Compose(transform).steps
            ]

    def _of_loader(self, step: Transform, fields: Fields) -> Transform:
        known = knowing_fields(checked(step), fields)

        def scale(sample: Sample, rng: object) -> Sample:
            # The Loader scales whole batches, by other and quicker code than for a sample.
            batch = known({self.image: sample[self.image][None]}, None)
            return sample | {self.image: batch[self.image][0]}

        return scale if isinstance(step, ToFloat) and not step.fields else known

    def __call__(self, sample: Sample, seed: int, seconds: list[float] | None = None) -> Any:
        """One seed gives one crop. The time of each step is added to `seconds`."""
        value: Any = sample | {self.image: sample[self.image].clone()}
        if self._takes_images:
            value = Pixels(value[self.image].permute(1, 2, 0).numpy(), PILLOW)
        rng = np.random.default_rng(seed)
        with seeded_globals(rng):
            for step in self._steps:
                start = perf_counter()
                value = step.call(value, rng)
                if seconds is not None:
                    seconds.append(perf_counter() - start)
        return as_object(value)

    def picture(self, sample: Sample, seed: int) -> torch.Tensor | None:
        """The image that is delivered, as C x H x W floats, if the result holds one."""
        value = self(sample, seed)
        value = value.get(self.image, value) if isinstance(value, dict) else value
        image = next((each for each in tensors_in(value) if each.ndim == 3), None)
        if image is not None and len(image) > 3:
            image = image.permute(2, 0, 1)
        return None if image is None or len(image) not in (1, 3) else image.detach().float().cpu()

    def times(self, samples: Sequence[Sample]) -> list[StepTime]:
        """Each step's mean on one core, by the median of three passes."""
        passes = []
        for _ in range(3):
            seconds: list[float] = []
            for seed, sample in enumerate(samples):
                self(sample, seed, seconds)
            passes.append(np.reshape(seconds, (len(samples), -1)).mean(0).tolist())
        means = map(median, zip(*passes, strict=True))
        return [StepTime(s.name, t, s.fused) for s, t in zip(self._steps, means, strict=True)]

    def ignores_scale(self, sample: Sample, side: int) -> bool:
        """Whether it keeps as much of a large picture as of a small one.

        On a ramp from dark to light, the spread of what is delivered tells how much was kept. A
        crop in pixels keeps a quarter as much of a ramp that is four times the size.
        """

        def spread(size: int) -> float:
            line = torch.linspace(32, 112, size)
            ramp = (line + line[:, None]).byte().expand(len(sample[self.image]), -1, -1)
            pictures = (self.picture({self.image: ramp}, seed) for seed in range(9))
            return median(0 if each is None else float(each[0].std()) for each in pictures)

        try:
            return spread(5 * side) > spread(5 * side // 4) / 2
        except Exception:  # It needs the other fields, or larger pictures.
            return False


def _name(step: object) -> str:
    step = getattr(step, "function", step)
    return str(getattr(step, "__name__", type(step).__name__))
