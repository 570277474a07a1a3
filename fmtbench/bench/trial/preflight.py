"""A first try of the user's code on a few samples, so that its errors come before any long work."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from fmtbench.bench.data.items import dataset_at
from fmtbench.bench.job.adapting import adapter_for
from fmtbench.bench.job.job import Job, image_name, picture_in, tensors_in, without_listed
from fmtbench.bench.job.steps import Steps
from fmtbench.bench.job.validation import without_chance
from fmtbench.bench.results.crowding import own_clock
from fmtbench.bench.settings import TORCH
from fmtbench.bench.trial.loaders import loader_of
from fmtbench.bench.trial.theirs import first_batch
from fmtbench.core.columns import spread
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields, name_of
from fmtbench.dataset.base import Sample
from fmtbench.dataset.stored import StoredDataset
from fmtbench.loading.device import resolve, synchronize
from fmtbench.transforms.base import is_own
from fmtbench.transforms.normalize import ToFloat

_SAMPLES, _TIMED, _STEPS = 32, 8, 3
_KEEPS_BY_SIZE = (
    "What the transform keeps depends on an image's size, so no smaller size is advised."
)


class Preflight(NamedTuple):
    job: Job
    # None where the user's own Dataset reads the source.
    dataset: StoredDataset | None
    # What their loader and their Dataset are given.
    path: str
    # What the loader resizes to, where there is no transform.
    size: str | None
    batch_size: int
    device: str


def preflight(asked: Preflight) -> Job:
    """The job, with what can only be learnt by running it."""
    job, dataset, batches = asked.job, asked.dataset, []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a worker.
    if job.dataset:
        with job.dataset.blamed():
            job = _with_dataset(job, asked.path)
    if job.transform and not job.preset and dataset is not None:
        with job.transform.blamed():
            job = _with_transform(job, dataset)
    torch.set_num_threads(threads)
    if job.baseline:
        with job.baseline.blamed():
            batches.append(next(iter(job.baseline.load()(asked.path)), None))
            job = _with_baseline(job, batches[0], {} if dataset is None else dataset.fields)
    ours = _first_batch(job, asked)
    if batches and (theirs := _described(batches[0])) != _described(ours):
        note = (
            f"Your loader delivers {theirs}, and the other cases {_described(ours)}, so they do "
            "unlike work. Give --transform the transform that your loader uses."
        )
        job = replace(job, notes=(*job.notes, note))
    if job.step:
        with job.step.blamed():
            for batch in batches + [ours] * _STEPS:
                start = perf_counter()
                job.step.load()(batch)
                synchronize(resolve(asked.device))
        job = replace(job, step_seconds=perf_counter() - start)
    return job


def _first_batch(job: Job, asked: Preflight) -> Any:
    size, dataset = job.batch_size or asked.batch_size, asked.dataset
    theirs = job.transform or job.dataset
    with theirs.blamed(surely=False) if theirs else nullcontext():
        if dataset is None:
            return first_batch(job, Path(asked.path), TORCH, resolve(asked.device), size)
        size = min(len(dataset), size)
        loader = loader_of(
            job, dataset, "block", asked.size, asked.device, batch_size=size, workers=0
        )
        loader.truncate(size)
        return job.as_users_batch(next(loader.epoch_batches(lambda: None)))


def _with_dataset(job: Job, path: str) -> Job:
    assert job.dataset is not None
    job.dataset.load()
    start = own_clock()
    dataset = dataset_at(job, path)
    job = replace(job, opening_seconds=own_clock() - start)
    dataset[0]  # It may import and compile.
    start, indices = own_clock(), spread(len(dataset), _SAMPLES).tolist()
    items = [dataset[index] for index in indices]
    seconds = (own_clock() - start) / len(items)
    if not _shapes(items[0]):
        raise UsageError("its items hold no tensor or array. End its transform with ToTensor()")
    try:
        stacks = default_collate(items) is not None
    except (RuntimeError, TypeError):  # As with boxes, which need a collate function of their own.
        stacks = False
    shapes = {each.shape[1:] if (each := picture_in(item)) is not None else () for item in items}
    side = max(shapes.pop(), default=None) if len(shapes) == 1 else None
    return replace(job, length=len(dataset), sample_seconds=seconds, stacks=stacks, side=side)


def _with_transform(job: Job, dataset: StoredDataset) -> Job:
    assert job.transform is not None
    theirs, fields, image = job.transform, dataset.fields, str(image_name(dataset.fields))
    adapter, steps = adapter_for(theirs.load(), fields, image), theirs.load()
    last = steps[-1] if isinstance(steps, list | tuple) and steps else None
    job = replace(
        job,
        transform=theirs.followed_by(adapter.lines),
        function=theirs if adapter.theirs_takes_images and adapter.lines else None,
        takes_images=adapter.takes_images,
        pairs=adapter.takes_images,
        step_takes=_pair_of(fields) if adapter.lines else (),
        scales_last=isinstance(last, ToFloat) and is_own(last),
    )
    job = replace(job, step_takes=("image", "label")) if job.pairs else job
    # Spread out, since neighbours are often of one size.
    count = len(dataset) if dataset.traits.streams is None else min(len(dataset), _SAMPLES)
    indices = dataset.traits.indices_at(spread(count, _SAMPLES)).tolist()
    steps, samples = Steps(job, fields), dataset.__getitems__(indices)
    results = [without_listed(steps(sample, seed), fields) for seed, sample in enumerate(samples)]
    _require_stacking(results, [dataset.keys[index] for index in indices])
    job = replace(job, sample_seconds=sum(step.seconds for step in steps.times(samples[:_TIMED])))
    size = tuple(picture.shape[1:]) if (picture := steps.picture(samples[0], 0)) is not None else ()
    steady = theirs.followed_by(without_chance(theirs.load(), size) + adapter.lines)
    if _repeats(replace(job, transform=steady), fields, samples, _shapes(results[0])):
        job = replace(job, validation=steady)
    if size and steps.ignores_scale(samples[0], max(size)):
        return replace(job, side=max(size))
    return replace(job, notes=(_KEEPS_BY_SIZE,))


def _require_stacking(results: list[Any], names: list[str]) -> None:
    shapes = {_shapes(each): name for name, each in zip(names, results, strict=True)}
    if len(shapes) > 1:
        one, other = (f"{key} gives {shape}" for shape, key in [*shapes.items()][:2])
        raise UsageError(
            f"its outputs do not stack into a batch: {one}, and {other}. End it with a crop or a "
            "resize to one size"
        )
    if not _shapes(results[0]):
        raise UsageError(
            f"its outputs do not stack into a batch: it gives {type(results[0]).__name__}, which "
            "is not a tensor. End it with ToTensor()"
        )
    default_collate(results)


def _repeats(job: Job, fields: Fields, samples: list[Sample], shapes: str) -> bool:
    """Whether its transform gives these shapes, and the same values under any seed."""
    try:
        steps = Steps(job, fields)
        for seed, sample in enumerate(samples):
            one, other = (without_listed(steps(sample, n), fields) for n in (seed, seed + _SAMPLES))
            same = all(map(torch.equal, tensors_in(one), tensors_in(other)))
            if not (same and _shapes(one) == shapes):
                return False
    except Exception:  # A step that is left needs one that was taken out.
        return False
    return True


def _pair_of(fields: Fields) -> tuple[str, ...]:
    """What a step that was written for `(images, targets)` takes."""
    image, target = image_name(fields), name_of("mask", fields) or "label"
    return (image, target) if image and target in fields and not name_of("boxes", fields) else ()


def _with_baseline(job: Job, batch: Any, fields: Fields) -> Job:
    first = next(tensors_in(batch), None)
    if first is None or not first.ndim:
        raise UsageError("it must return a loader whose batches hold tensors")
    job = replace(job, batch_size=len(first))
    if job.takes_images:
        return job
    # So that one step can take the batches of both loaders.
    takes = _pair_of(fields) if isinstance(batch, list | tuple) else ()
    return replace(job, step_takes=takes, pairs=fields.keys() == {"image", "label"} == {*takes})


def _shapes(value: Any) -> str:
    return ", ".join("x".join(map(str, each.shape)) for each in tensors_in(value) if each.ndim)


def _described(batch: Any) -> str:
    image: torch.Tensor = max(tensors_in(batch), key=torch.numel)
    return f"{_shapes(image[0])} of {str(image.dtype).removeprefix('torch.')}"
