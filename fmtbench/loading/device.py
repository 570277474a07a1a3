"""Getting batches onto the device while the one before is in use."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import islice
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fmtbench.core import buffers, forks
from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError
from fmtbench.loading.collate import map_tensors
from fmtbench.loading.pipeline import Stats
from fmtbench.loading.workers.pool import Workers
from fmtbench.transforms.cuda import driver
from fmtbench.transforms.cuda.decoder import Decoder

# At most this many batches are on their way to the device at once.
UPLOADS = 3
# For each slot that is page-locked: the count of forks at that time, and what unlocks it.
_locks: WeakKeyDictionary[buffers.Slot, tuple[int, ExitStack]] = WeakKeyDictionary()


def resolve(device: str | int | torch.device) -> torch.device:
    if automatic := device == "auto":
        cuda, mps = torch.cuda.is_available(), torch.backends.mps.is_available()
        device = "cuda" if cuda else "mps" if mps else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise UsageError(
            f"Unknown device {device!r}. Use auto, cpu, cuda, cuda:N or mps."
        ) from error
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("This torch has no MPS device. Use the device 'auto' or 'cpu'.")
    if chosen.type != "cuda":
        return chosen
    gpus, index = torch.cuda.device_count(), chosen.index
    if gpus and index is None:
        index = torch.cuda.current_device()
        if automatic and not index:
            # A launcher may show each rank only its own GPU.
            index = int(os.environ.get("LOCAL_RANK", 0)) % gpus
    if not gpus or index >= gpus:
        raise UsageError(f"There is no {chosen}: torch sees {gpus} GPUs. Use the device 'auto'.")
    return torch.device("cuda", index)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


class Copier:
    """`send` runs in a thread of its own, ahead of `receive` in the caller's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device), sent)

    def close(self) -> None:
        """Wait for what has been sent."""


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, since torch reuses GPU memory only on the stream that first had it."""
    # Its work is brief, and must not queue behind a training step's.
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


@cache
def _kernel(index: int) -> driver.Kernel:
    return driver.Kernel(index, torch.cuda.get_device_capability(index))


_decoder = cache(Decoder)


class Cuda:
    """Every call that needs a GPU. Tests put a stand-in here to check the order of the calls."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, _side_stream(device)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all that is done ahead of the caller."""
        # Without the device, a new thread would open a context on GPU 0.
        with torch.cuda.device(self._device), driver.beside_captures():
            yield

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, in memory that torch recycles only once its uploads have ended."""
        return tensor.pin_memory()

    def page_lock(self, address: int, size: int) -> bool:
        status = torch.cuda.cudart().cudaHostRegister(address, size, 0)  # type: ignore[no-untyped-call]
        if int(status):
            # CUDA keeps the error for this thread's next kernel, so give it one.
            with suppress(RuntimeError), torch.cuda.stream(self._side):
                torch.ones(1, device=self._device)
        return not int(status)

    def page_unlock(self, address: int) -> None:
        with self.working():
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]

    def upload(self, pinned: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._side):
            return pinned.to(self._device, non_blocking=True)

    def upload_into(self, pinned: torch.Tensor, target: torch.Tensor) -> None:
        with torch.cuda.stream(self._side):
            target.copy_(pinned, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._side):
            return tensor.cpu()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.stream(self._side):
            return torch.empty(shape, dtype=dtype, device=self._device)

    def decode(self, files: Sequence[Array], places: Sequence[Any]) -> tuple[list[int], Any]:
        return _decoder(self._device.index).decode(files, places, self._side.cuda_stream)

    def launch(self, tasks: int, *addresses: int) -> None:
        _kernel(self._device.index).launch(self._side.cuda_stream, tasks, *addresses)

    def mark_uploads(self) -> Any:
        # One that blocks lets a thread sleep while it waits, and cores may be few.
        return self._side.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]

    def follow_default_stream(self) -> None:
        """Later marks also cover what a worker thread has queued on the GPU."""
        self._side.wait_stream(torch.cuda.default_stream(self._device))

    def wait_for(self, event: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def claim(self, tensor: torch.Tensor) -> torch.Tensor:
        # Its memory belongs to the side stream, which must not recycle it under the caller's work.
        if tensor.layout == torch.strided:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor


class CudaCopier(Copier):
    """Uploads straight from batch memory, each slot of which it page-locks once."""

    def __init__(self, device: torch.device, cuda: Cuda) -> None:
        super().__init__(device)
        self.cuda, self._may_lock = cuda, True
        # Holding a batch keeps its slots from being filled again while they are being read.
        self._uploading: deque[tuple[Any, Any]] = deque()

    def send(self, batch: Any) -> Any:
        with self.cuda.working():
            while self._uploading and (
                len(self._uploading) >= UPLOADS or self._uploading[0][0].query()
            ):
                self._finish_upload()
            on_device = map_tensors(self._upload, batch)
            uploaded = self.cuda.mark_uploads()
        self._uploading.append((uploaded, batch))
        return on_device, uploaded

    def _finish_upload(self) -> None:
        self._uploading[0][0].synchronize()
        self._uploading.popleft()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:  # These cannot be pinned.
            moved = tensor.to(self.device)
            self.cuda.follow_default_stream()
            return moved
        return self.cuda.upload(self.pinned(tensor))

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Itself, or a copy. It must be held until its upload has ended."""
        slot = buffers.slot_at(tensor.data_ptr()) if tensor.nbytes >= buffers.LEAST_BYTES else None
        if slot is not None:
            self._unlock_if_forked(slot)
            if slot not in _locks and self._may_lock:
                self._page_lock(slot)
            if slot in _locks:
                return tensor
        # torch cannot pin what `expand` makes.
        return self.cuda.pinned(tensor.clone() if 0 in tensor.stride() else tensor)

    def _unlock_if_forked(self, slot: buffers.Slot) -> None:
        """After a fork, a write may move private pages, while the GPU goes on reading the old ones.

        Only newer Linux kernels prevent that, by copying locked pages as they fork.
        """
        if slot.descriptor is None and slot in _locks and _locks[slot][0] != forks.count():
            self.cuda.mark_uploads().synchronize()
            _locks.pop(slot)[1].close()

    def _page_lock(self, slot: buffers.Slot) -> None:
        cuda, address, owner = self.cuda, slot.address, os.getpid()
        with forks.postponed():
            self._may_lock, forks_before = cuda.page_lock(address, slot.size), forks.count()
        if self._may_lock:
            unlock = slot.cleanups.enter_context(ExitStack())
            unlock.callback(lambda: cuda.page_unlock(address) if os.getpid() == owner else None)
            _locks[slot] = forks_before, unlock
        else:
            warnings.warn(
                "CUDA could not page-lock batch memory, so each batch is copied once more on its "
                "way to the GPU. Check `ulimit -l`.",
                stacklevel=1,
            )

    def receive(self, sent: Any) -> Any:
        batch, uploaded = sent
        self.cuda.wait_for(uploaded)
        return map_tensors(self.cuda.claim, batch)

    def close(self) -> None:
        while self._uploading:
            self._finish_upload()


def copied(
    batches: Iterator[Any],
    copier: Copier,
    stats: Stats,
    is_ready: Callable[[], bool] = lambda: True,
) -> Generator[Any, None, None]:
    """Each batch on the device, with the next one on its way if that one `is_ready`."""
    with closing(copier), closing(Workers(copier, 1)) as sender:
        sending = (sender.submit("send", batch) for batch in batches)
        under_way = deque[Any]()
        while True:
            under_way.extend(islice(sending, 0 if under_way else 1))
            if not under_way:
                return
            under_way.extend(islice(sending, is_ready()))
            start = perf_counter()
            batch = copier.receive(under_way.popleft().result())
            stats.copy_wait += perf_counter() - start
            yield batch


def copier_for(device: torch.device) -> Copier | None:
    if device.type == "cuda":
        return CudaCopier(device, Cuda(device))
    return None if device.type == "cpu" else Copier(device)
