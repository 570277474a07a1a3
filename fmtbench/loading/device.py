"""Getting batches onto the device while the one before is in use."""

import os
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from fmtbench.core.errors import UsageError
from fmtbench.loading.collate import map_tensors

# One batch is being staged, one is on the bus, and one has just arrived.
STAGING_SLOTS = 3


def resolve(device: str | int | torch.device) -> torch.device:
    if device == "auto":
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
        # A launcher may show each rank only its own GPU.
        local_rank = os.environ.get("LOCAL_RANK")
        index = torch.cuda.current_device() if local_rank is None else int(local_rank) % gpus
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


class Cuda:
    """Every call that needs a GPU. Tests put a stand-in here to check the order of the calls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        # Or a new thread would open a context on GPU 0.
        with torch.cuda.device(self._device):
            return torch.empty_like(tensor, pin_memory=True)

    def upload(self, pinned: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            return pinned.to(self._device, non_blocking=True)

    def mark_uploads(self) -> Any:
        return self._side.record_event()

    def wait_for(self, event: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def claim(self, tensor: torch.Tensor) -> torch.Tensor:
        # Its memory belongs to the side stream, which must not recycle it under the caller's work.
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor


@dataclass
class _Slot:
    buffers: dict[int, torch.Tensor] = field(default_factory=dict)
    uploaded: Any = None


class CudaCopier(Copier):
    def __init__(self, device: torch.device, cuda: Cuda) -> None:
        super().__init__(device)
        self._cuda = cuda
        self._slots = [_Slot() for _ in range(STAGING_SLOTS)]

    def send(self, batch: Any) -> Any:
        slot = self._slots.pop(0)
        self._slots.append(slot)
        if slot.uploaded is not None:
            slot.uploaded.synchronize()
        numbers = count()
        on_device = map_tensors(lambda tensor: self._upload(slot, next(numbers), tensor), batch)
        slot.uploaded = self._cuda.mark_uploads()
        return on_device, slot.uploaded

    def _upload(self, slot: _Slot, number: int, tensor: torch.Tensor) -> torch.Tensor:
        buffer = slot.buffers.get(number)
        if buffer is None or _layout(buffer) != _layout(tensor):
            buffer = slot.buffers[number] = self._cuda.pinned_like(tensor)
        return self._cuda.upload(buffer.copy_(tensor))

    def receive(self, sent: Any) -> Any:
        batch, uploaded = sent
        self._cuda.wait_for(uploaded)
        return map_tensors(self._cuda.claim, batch)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def copier_for(device: torch.device) -> Copier | None:
    if device.type == "cuda":
        return CudaCopier(device, Cuda(device))
    return None if device.type == "cpu" else Copier(device)
