"""`fmtbench.DataLoader`."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.utils import data
from typing_extensions import TypeVar

from fmtbench.compat import order
from fmtbench.compat.delegating import reason_to_delegate
from fmtbench.compat.iterator import OnOurWorkers, on_torchs_workers
from fmtbench.compat.planning import Arrangement, Extras
from fmtbench.compat.script.takeover import surroundings_of
from fmtbench.core.errors import UsageError, require_choice
from fmtbench.loading.device import resolve
from fmtbench.loading.loader import require_kinds
from fmtbench.loading.notice import Notice
from fmtbench.loading.order.epochs import STATE_VERSION, Epochs
from fmtbench.loading.order.user_sampler import as_distributed
from fmtbench.loading.placement import PLACES
from fmtbench.loading.reuse.cache import Cache
from fmtbench.loading.reuse.settings import Reuse

T_co = TypeVar("T_co", covariant=True, default=Any)


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader on fmtbench's workers: the same arguments, order and random draws.

    Args:
        dataset: Any Dataset. An IterableDataset is loaded by torch's own workers.
        batch_size: How many items make a batch. None gives them one by one.
        shuffle: Whether each pass takes a new random order. "block" reads runs of neighbouring
            samples and mixes them in memory, for slow storage. It also goes with a
            `DistributedSampler`, which then gives the rank, the seed and the epoch.
        sampler: Gives the keys of the items, in place of `shuffle`.
        batch_sampler: Gives the keys of each batch.
        num_workers: How many processes load. With 0 the caller does.
        collate_fn: Makes a batch of a list of items.
        pin_memory: Whether batches come in page-locked memory. `device` is quicker.
        drop_last: Whether to leave out a last batch that is not full.
        timeout: If above 0, the seconds to wait for a worker's batch.
        worker_init_fn: Called in each new worker, with its number.
        multiprocessing_context: The start method of the workers, or a context.
        generator: Draws the order and the workers' seeds, in place of torch's global one.
        prefetch_factor: How many batches each worker loads ahead. The default is 2.
        persistent_workers: Whether workers are kept from pass to pass.
        pin_memory_device: Ignored, as torch now ignores it.
        in_order: False allows batches in any order. They then come from torch's own workers.
        reuse: `Reuse(...)` delivers each sample several times for one read. An ImageFolder's
            transform runs for each use. Any other dataset is refused if its items are random.
        cache: `Cache(...)` keeps samples from one epoch to the next, on the same terms.
        device: Where batches go, such as "cuda" or "auto".
        process_on: Where the fused steps run. "device" decodes and transforms on an NVIDIA GPU,
            "cpu" does all in the workers, and "auto" moves the conversion to floats.
        rank: With `world_size`, takes this rank's share of each epoch, with no sampler.
        world_size: The number of ranks.
        fuse: Whether the steps of torchvision and timm that the dataset holds run on fmtbench's
            kernels. With False, batches are torch's to the bit. "all" does as `fmtbench exec`
            does, and also reaches a `Compose` in a global or a closure, and `Image.open`.
    """

    device: torch.device

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | str | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        reuse: Reuse | None = None,
        cache: Cache | None = None,
        device: str | int | torch.device = "cpu",
        process_on: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        fuse: bool | Literal["all"] = True,
    ) -> None:
        if isinstance(fuse, str):
            require_choice("value of fuse", fuse, ("all",))
        require_kinds((reuse, Reuse), (cache, Cache))
        require_choice("process_on", process_on, PLACES)
        if isinstance(shuffle, str):
            require_choice("shuffle", shuffle, ("global", "block"))
        # Lightning builds the loader again, with a DistributedSampler around our sampler.
        wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        by_block = shuffle == "block" or isinstance(wrapped, order.BlockShuffle)
        extras = Extras(resolve(device), by_block, reuse, cache, rank, world_size, fuse, process_on)
        if isinstance(dataset, data.IterableDataset):
            if needs := extras.needs_plan or (cache and "cache"):
                name = type(dataset).__name__
                raise UsageError(
                    f"{needs} needs samples by index, and {name} is an IterableDataset."
                )
        elif shuffle == "block" and as_distributed(sampler) is not None:
            shuffle = None
        elif sampler is None and batch_sampler is None:
            sampler, shuffle = _own_sampler(dataset, shuffle, generator), None
        shuffled = None if shuffle is None else bool(shuffle)
        super().__init__(
            *(dataset, batch_size, shuffled, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order, self.__extras, self.__notice = in_order, extras, Notice()
        # Frameworks build a loader again from these. A subclass may have set its own.
        for name, value in vars(extras).items():
            if name != "by_block" and name not in vars(self) and not hasattr(type(self), name):
                setattr(self, name, value)
        self.__arrangement: Arrangement | None = None
        self.__last: Callable[[], Any] | None = None
        if not self.__delegates():
            self.__arranged()

    def __delegates(self) -> bool:
        ours = self.__extras.needs_plan or self.__extras.cache
        return not ours and reason_to_delegate(self) is not None

    def __arranged(self) -> Arrangement:
        if self.__arrangement is None or not self.__arrangement.fits(self):
            self.__arrangement = Arrangement(self, self.__extras)
        return self.__arrangement

    @property
    def _epochs(self) -> Epochs | order.SampledEpochs:
        return self.__arranged().epochs

    def __len__(self) -> int:
        """The number of batches in a pass."""
        epochs = None if self.__delegates() else self.__arranged().epochs
        return len(epochs.plan.sizes) if isinstance(epochs, Epochs) else super().__len__()

    def _get_iterator(self) -> Any:
        """From the attributes as they are now, since programs and frameworks set them."""
        extras, around = self.__extras, surroundings_of(self, self.__extras.fuse)
        if self.__delegates():
            iterator = on_torchs_workers(self, extras, around)
        else:
            iterator = OnOurWorkers(self, extras, DataLoader.__arranged, self.__notice, around)
        self.__last = weakref.ref(iterator)
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a rank that is spawned, has no pass and no workers yet."""
        return vars(self) | {"_iterator": None, "_DataLoader__last": None}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain JSON."""
        if self.__delegates():
            return {"version": STATE_VERSION}
        return self.__arranged().epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass the rest of the saved one.

        Args:
            state: What `state_dict` returned.
        """
        if self.__delegates():
            reason = reason_to_delegate(self)
            warnings.warn(f"This loader starts its epoch again, since {reason}.", stacklevel=2)
            return
        epochs = self.__arranged().epochs
        if isinstance(epochs, Epochs) and isinstance(state, dict) and state.get("seed"):
            # It may be a generator's, which is another in each process unless the program sets it.
            epochs.planner = replace(epochs.planner, seed=state["seed"])
        epochs.load_state_dict(state)

    def close(self) -> None:
        """End the last pass and its workers. A later pass starts anew."""
        iterator, self._iterator = self.__last and self.__last(), None
        getattr(iterator, "_shutdown_workers", lambda: None)()


def _own_sampler(dataset: Any, shuffle: object, generator: torch.Generator | None) -> Any:
    if shuffle == "block":
        return order.BlockShuffle(dataset, generator)
    if shuffle:
        return order.RandomSampler(dataset, generator=generator)
    return order.SequentialSampler(dataset)
