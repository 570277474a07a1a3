"""A first try of the user's code on a few samples, so that its errors come before any long work."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from fmtbench.bench.job.job import Job, tensors_in, without_listed
from fmtbench.bench.job.steps import Steps
from fmtbench.bench.trial.loaders import loader_of
from fmtbench.core.columns import spread
from fmtbench.core.errors import UsageError
from fmtbench.dataset.stored import StoredDataset
from fmtbench.loading.device import resolve, synchronize

_SAMPLES, _STEPS = 32, 3


class Preflight(NamedTuple):
    job: Job
    dataset: StoredDataset
    # Of the source's files, for the user's loader.
    folder: Path | None
    # What the loader resizes to, where there is no transform.
    size: str | None
    batch_size: int
    device: str


def preflight(asked: Preflight) -> Job:
    """The job, with what can only be learnt by running it."""
    job, dataset, batches = asked.job, asked.dataset, []
    if job.transform and not job.preset:
        with job.transform.blamed():
            job = _with_transform(job, dataset)
    if job.baseline:
        with job.baseline.blamed():
            batches.append(next(iter(job.baseline.load()(str(asked.folder))), None))
            job = _with_baseline(job, batches[0], dataset)
    count = min(len(dataset), job.batch_size or asked.batch_size)
    with job.transform.blamed(surely=False) if job.transform else nullcontext():
        loader = loader_of(
            job, dataset, "block", asked.size, asked.device, batch_size=count, workers=0
        )
        loader.truncate(count)
        ours = job.as_users_batch(next(loader.epoch_batches(lambda: None)))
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


def _with_transform(job: Job, dataset: StoredDataset) -> Job:
    assert job.transform is not None
    takes_images = _takes_images(job.transform.load())
    job = replace(job, takes_images=takes_images, pairs=takes_images)
    # Spread out, since neighbours are often of one size.
    last = len(dataset) if dataset.traits.streams is None else min(len(dataset), _SAMPLES)
    indices = dataset.traits.indices_at(spread(last, _SAMPLES)).tolist()
    steps, samples = Steps(job, dataset.fields), dataset.__getitems__(indices)
    results = [steps(sample, seed) for seed, sample in enumerate(samples)]
    results = [without_listed(each, dataset.fields) for each in results]
    shapes = {_shapes(each): dataset.keys[i] for i, each in zip(indices, results, strict=True)}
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
    picture = steps.picture(samples[0], 0)
    if picture is not None and steps.ignores_scale(samples[0], max(picture.shape[1:])):
        return replace(job, side=max(picture.shape[1:]))
    note = "What the transform keeps depends on an image's size, so no smaller size is advised."
    return replace(job, notes=(note,))


def _takes_images(transform: Any) -> bool:
    """As against the Loader's steps, which take a sample and a generator."""
    if isinstance(transform, list | tuple) or type(transform).__module__.startswith("fmtbench."):
        return False
    if not callable(transform):
        raise UsageError(f"it is of the type {type(transform).__name__}, and not a transform")
    try:
        inspect.signature(transform).bind("image")
    except TypeError:
        return False
    return True


def _with_baseline(job: Job, batch: Any, dataset: StoredDataset) -> Job:
    first = next(tensors_in(batch), None)
    if first is None or not first.ndim:
        raise UsageError("it must return a loader whose batches hold tensors")
    # So that one step can take the batches of both loaders.
    as_theirs = isinstance(batch, list | tuple) and dataset.fields.keys() == {"image", "label"}
    return replace(job, batch_size=len(first), pairs=job.takes_images or as_theirs)


def _shapes(value: Any) -> str:
    return ", ".join("x".join(map(str, each.shape)) for each in tensors_in(value) if each.ndim)


def _described(batch: Any) -> str:
    image: torch.Tensor = max(tensors_in(batch), key=torch.numel)
    return f"{_shapes(image[0])} of {str(image.dtype).removeprefix('torch.')}"
