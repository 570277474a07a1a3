"""What fmtbench is measured against: torch's DataLoader over Pillow, or the user's own loader."""

import io
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.bench.job.job import Job, image_name, tensors_in
from fmtbench.core.schema import name_of
from fmtbench.dataset.base import Dataset, Sample
from fmtbench.images import codec
from fmtbench.loading.collate import batch_of_columns, batch_of_samples
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.transforms.compose import Compose
from fmtbench.transforms.dice import OwnDice
from fmtbench.transforms.sample import SampleState
from fmtbench.transforms.targets import takes_targets, with_targets

_PILLOW_MODES = {"rgb": "RGB", "gray": "L"}
# A loader that cannot be cut short has begun later batches when the clock stops. In whole rounds
# of its workers, and this many, little of its work goes uncounted.
_LEAST_ROUNDS = 3


class _Batches(torch.utils.data.Dataset[Any]):
    """Whole batches, so that DataLoader spends nothing on collating."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> dict[str, Any]:
        columns = self._dataset.decode(indices, self._dataset.read(indices))
        batch = batch_of_columns(columns, self._dataset.fields, torch.channels_last)
        return batch | {"index": torch.from_numpy(indices)}


class _Items(torch.utils.data.Dataset[Any]):
    """As torchvision's ImageFolder: open a file with Pillow, convert it, and transform it."""

    def __init__(self, dataset: Dataset, job: Job) -> None:
        assert job.transform is not None
        self._dataset, self._name = dataset, str(image_name(dataset.fields))
        self._mode = _PILLOW_MODES.get(str(dataset.fields[self._name].mode))
        self._transform = job.transform.load()
        self._of_image = self._transform if job.takes_images else None
        if job.preset and self._mode and dataset.fields.keys() <= {"image", "label"}:
            self._of_image = job.preset
        self._function: Any = job.function and job.function.load()
        if self._of_image is None:
            self._program = Compose(self._transform).compile(dataset.fields)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._function is not None:
            return self._through_function(self._dataset[index]) | {"index": index}
        if self._of_image is None:
            sample, rng = self._dataset[index], np.random.default_rng(index)
            dice = OwnDice(rng)
            state = SampleState(sample, self._dataset.fields, dice)
            self._program.draw(state, dice)
            return state.sample(final=False) | {"index": index}
        columns = self._dataset.read(np.array([index]))
        image = self._of_image(self._opened(columns[self._name][0]))
        return {"image": image, "label": columns.get("label", [-1])[0], "index": index}

    def _through_function(self, sample: Sample) -> Sample:
        """Their own steps, unfused, on a sample that has more than a label."""
        pixels, fields = sample[self._name].permute(1, 2, 0), self._dataset.fields
        sample = sample | {self._name: Image.fromarray(pixels.squeeze(2).numpy())}
        if takes_targets(self._function):
            return with_targets(self._function, sample, self._name, fields, batched=False)
        return sample | {self._name: self._function(sample[self._name])}

    def _opened(self, data: bytes) -> Image.Image:
        if self._mode and codec.is_picture(data):
            return Image.open(io.BytesIO(data)).convert(self._mode)
        return Image.fromarray(codec.decode(data, self._dataset.fields[self._name]).squeeze())


class BaselineLoader:
    """Loose files, decoded by Pillow, under torch's DataLoader."""

    executor = "dataloader"

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        workers: int,
        seed: int,
        device: torch.device,
        ranks: Ranks = ALONE,
        job: Job | None = None,
    ) -> None:
        self.workers, self.device, self._fields = workers, device, dataset.fields
        self._items = _Items(dataset, job) if job and job.transform else _Batches(dataset)
        self._count, self._batch_size, self._ranks = len(dataset), batch_size, ranks
        self._samples, self._rng = len(dataset), np.random.default_rng(seed)

    def truncate(self, samples: int) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return -(-self._samples // self._batch_size)

    def _order(self, ready: Callable[[], None]) -> Iterator[Any]:
        order = self._ranks.share(self._rng.permutation(self._count))[: self._samples]
        # DataLoader asks for the first batch as soon as its workers are up.
        ready()
        yield from np.split(order, range(self._batch_size, len(order), self._batch_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.epoch_batches(lambda: None)

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        order: dict[str, Any] = {"batch_sampler": self._order(ready)}
        if isinstance(self._items, _Batches):
            order = {"batch_size": None, "sampler": order["batch_sampler"]}
        elif name_of("boxes", self._fields):
            layout = torch.contiguous_format
            order["collate_fn"] = partial(batch_of_samples, fields=self._fields, layout=layout)
        with warnings.catch_warnings():
            # More workers than cores is right for slow storage.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            pinned = self.device.type == "cuda"
            loader = torch.utils.data.DataLoader(
                self._items, num_workers=self.workers, pin_memory=pinned, **order
            )
            batches = iter(loader)
        return (moved(batch, self.device) for batch in batches)


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(each, device) for each in value)
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value


class UsersLoader:
    """It does not say which samples it delivers, so they are only counted."""

    executor = "dataloader"

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        assert job.baseline is not None
        self._loader, self._batch_size = job.baseline.load()(str(folder)), job.batch_size or 1
        self.workers, self.device = int(getattr(self._loader, "num_workers", 0)), device
        self._batches = 0

    def truncate(self, samples: int) -> None:
        each = max(1, self.workers)
        self._batches = each * max(_LEAST_ROUNDS, round(samples / self._batch_size / each))
        if isinstance(self._loader, Sized):
            with suppress(TypeError):  # A DataLoader of a stream has no length after all.
                self._batches = min(self._batches, len(self._loader))

    def __len__(self) -> int:
        return self._batches

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        batches = iter(self._loader)
        ready()
        for batch in islice(batches, self._batches):
            count = len(next(tensors_in(batch)))
            yield {"theirs": moved(batch, self.device), "index": torch.arange(count)}
