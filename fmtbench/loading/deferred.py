"""A batch whose last steps are left to the device, as a worker sends it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fmtbench.core import buffers
from fmtbench.core.columns import Array
from fmtbench.loading.collate import map_tensors
from fmtbench.transforms.batching import Batching
from fmtbench.transforms.cuda.layout import Chunk
from fmtbench.transforms.normalize import scaled
from fmtbench.transforms.pending import Pending


class Output:
    """It stands in a batch for a tensor that the device is to make."""

    def __init__(self, pending: Pending, number: int) -> None:
        self.number, self.shape, self.kind = number, tuple(pending.shape), pending.kind
        self.channels_last, self.scale = pending.channels_last, pending.rests[0].scale
        self.dtype, self.count = pending.dtype, len(pending.rests)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        channels, *size = self.shape[-3:]
        return (
            (self.count, *size, channels) if self.channels_last else (self.count, channels, *size)
        )

    def shaped(self, stored: torch.Tensor) -> torch.Tensor:
        return (stored.permute(0, 3, 1, 2) if self.channels_last else stored).view(self.shape)

    def dressed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)


@dataclass
class Unscaled:
    """Images of uint8, which are a quarter as much to upload as floats."""

    output: Output
    # N x H x W x C.
    pixels: torch.Tensor
    # What is erased: rows of an image's number, a box, and the shape of its part of `values`.
    boxes: Array
    values: torch.Tensor | None

    def finished(self) -> torch.Tensor:
        """With torch's own operations, on any device."""
        output, start = self.output, 0
        layout = torch.channels_last if output.channels_last else torch.contiguous_format
        assert output.scale is not None
        images = scaled(self.pixels.permute(0, 3, 1, 2), output.scale, layout)
        for row, top, left, height, width, *shape in self.boxes.tolist():
            assert self.values is not None
            values = self.values[start : (start := start + shape[0] * shape[1] * shape[2])]
            images[row, :, top : top + height, left : left + width] = values.view(shape)
        return output.dressed(images.view(output.shape))


class Staged(NamedTuple):
    """For the device stage, which makes each of the batch's `outputs` from the `chunks`."""

    batch: Any
    outputs: list[Output]
    chunks: list[Chunk]
    # While the stage is still to be checked: the same tensors from the CPU.
    expected: list[torch.Tensor] | None


def deferred(batch: Any, made: Batching) -> Any:
    """With something that can be sent in place of each stand-in."""
    deferral, found = made.deferral, list[tuple[Pending, Output]]()
    assert deferral is not None

    def replaced(pending: Pending) -> Any:
        if not pending.rests:
            return pending.made()
        found.append((pending, output := Output(pending, len(found))))
        return output if deferral.pixels else _unscaled(pending, output, made)

    batch = map_tensors(replaced, batch, Pending)
    if not (found and deferral.pixels):
        return batch
    from fmtbench.transforms.cuda.tasks import Target, chunks  # It loads numba.

    targets = [
        Target(rest, output.number, row, output.channels_last)
        for pending, output in found
        for row, rest in enumerate(pending.rests)
    ]
    expected = [pending.on_the_cpu() for pending, _ in found] if deferral.checked else None
    return Staged(
        batch, [output for _, output in found], chunks(targets, deferral.resident), expected
    )


def _unscaled(pending: Pending, output: Output, made: Batching) -> Unscaled:
    rows: list[Any] = [rest.source for rest in pending.rests]
    pixels = made.stacked([*map(torch.from_numpy, rows)], channels_last=False)
    if pixels is None:
        memory = buffers.empty((len(rows), *rows[0].shape), np.uint8)
        pixels = torch.from_numpy(np.stack(rows, out=memory))
    erased = [(row, *erase) for row, rest in enumerate(pending.rests) for erase in rest.erased]
    boxes = np.array([(row, *box, *values.shape) for row, box, values in erased])
    values = torch.from_numpy(np.concatenate([v for *_, v in erased], None)) if erased else None
    return Unscaled(output, pixels, boxes, values)
