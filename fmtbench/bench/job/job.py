"""What a run knows of the job, from its flags and from a first try of the user's code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fmtbench.bench.job.code import Code
from fmtbench.bench.job.presets import Preset
from fmtbench.bench.results.file import JobInfo
from fmtbench.bench.settings import RunSettings
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields


@dataclass(frozen=True)
class Job:
    transform: Code | None = None
    baseline: Code | None = None
    step: Code | None = None
    preset: Preset | None = None
    # Whether the transform is a function of a Pillow image, and not a list of the Loader's steps.
    takes_images: bool = False
    # A function from a path to the user's Dataset, its length over the source, and whether torch's
    # own collate function can stack its items.
    dataset: Code | None = None
    length: int | None = None
    stacks: bool = True
    # The user's function of a Pillow image, where `transform` is a step of the Loader around it.
    function: Code | None = None
    # Like `transform`, with no chance in it. None where none could be made of it.
    validation: Code | None = None
    # Whether the transform is a list whose last step scales to floats, which a GPU does better.
    scales_last: bool = False
    # Whether the advised loader's batch is (images, labels), and not the Loader's dict.
    pairs: bool = False
    # The two fields that the user's step takes, if it does not take that dict.
    step_takes: tuple[str, ...] = ()
    # The longer side of what the transform delivers. None where it depends on the size of what
    # it is given, as a crop in pixels does, so that images must be stored as large as they are.
    side: int | None = None
    # For one core to transform a decoded sample, or to make an item of the user's Dataset.
    sample_seconds: float | None = None
    # To build the user's Dataset, as each trial must.
    opening_seconds: float = 0.0
    # Where samples are so slow that whole rounds of the usual batches would make trials long.
    largest_batch: int | None = None
    # Of the user's loader, and of their step.
    batch_size: int | None = None
    step_seconds: float | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: RunSettings, fields: Fields) -> "Job":
        baseline = None if settings.baseline is None else Code.named("baseline", settings.baseline)
        step = None if settings.step is None else Code.named("step", settings.step)
        if settings.dataset is not None:
            return cls(None, baseline, step, dataset=Code.named("dataset", settings.dataset))
        if (label := settings.transform) is None:
            return cls(None, baseline, step)
        if (image := image_name(fields)) is None:
            raise UsageError(f"{settings.source} has no images to transform. Give --size instead.")
        if (preset := Preset.named(label, *fields[image].channels)) is None:
            return cls(Code.named("transform", label), baseline, step)
        pairs = fields.keys() == {"image", "label"}
        return cls(
            *(preset.code(label), baseline, step, preset),
            validation=replace(preset, name="eval").code(label),
            scales_last=True,
            pairs=pairs,
            step_takes=("image", "label") * pairs,
            side=preset.side,
        )

    @property
    def users_code(self) -> list[Code]:
        return [code for code in self._codes if code.home]

    @property
    def _codes(self) -> list[Code]:
        return [*filter(None, (self.transform, self.dataset, self.baseline, self.step))]

    @property
    def transforms(self) -> bool:
        return bool(self.transform or self.dataset)

    def as_users_batch(self, batch: dict[str, Any]) -> Any:
        """From the dict that a trial's loader gives, what the user's step takes."""
        if "theirs" in batch:
            return batch["theirs"]
        return [batch[name] for name in self.step_takes] or batch

    def describe(self) -> JobInfo:
        codes = self._codes
        lines = {code.role: code.lines for code in codes}
        if self.preset and self.pairs:
            module = Preset.__module__
            lines["pillow"] = f"from {module} import Preset\ntransform = {self.preset!r}"
        lines |= {"validation": self.validation.lines} if self.validation else {}
        labels: dict[str, Any] = {code.role: code.label for code in codes}
        forms = {
            name: getattr(self, name) for name in ("takes_images", "pairs", "scales_last", "stacks")
        }
        return JobInfo(**labels, lines=lines, **forms)


def image_name(fields: Fields) -> str | None:
    names = [name for name, field in fields.items() if field.kind == "image"]
    return "image" if "image" in names else next(iter(names), None)


def without_listed(values: Any, fields: Fields) -> Any:
    """A sample or a batch, less its text and its objects, which are not meant to stack."""
    if not isinstance(values, dict):
        return values
    return {n: value for n, value in values.items() if not (n in fields and fields[n].listed)}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Of any nest of lists and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield torch.from_numpy(value.copy())
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def picture_in(value: Any) -> torch.Tensor | None:
    """The first image within it, as C x H x W floats."""
    image = next((each for each in tensors_in(value) if each.ndim == 3), None)
    if image is not None and len(image) > 3:
        image = image.permute(2, 0, 1)
    return None if image is None or len(image) not in (1, 3) else image.detach().float().cpu()
