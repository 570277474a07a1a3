"""Writing down a batch's remaining passes as the numbers that `kernels.cu` reads."""

import pickle
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from fmtbench.core import buffers
from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.ragged import Ragged
from fmtbench.images.encoded import Encoded, File
from fmtbench.transforms.actions import Blur, Colour, Crop, Erase, Scale, Tone, Warp
from fmtbench.transforms.cpu import render, tones
from fmtbench.transforms.cpu.cut import Cut, Indices
from fmtbench.transforms.cuda import layout
from fmtbench.transforms.cuda.layout import SPACE_BITS, TYPES, Chunk, Kind
from fmtbench.transforms.rest import Rest

_ALIGNMENT = 256
_NOWHERE = -1


class Target(NamedTuple):
    """An image's place in the batch: which of its tensors, and which image of that one."""

    rest: Rest
    tensor: int
    row: int
    channels_last: bool


class _Image(NamedTuple):
    address: int
    pitch: int
    height: int
    width: int
    channels: int
    # Whether a pass may change it. Views share their source.
    own: bool


def chunks(targets: Sequence[Target], resident: Array | None) -> list[Chunk]:
    """`resident` is memory of which the device has a copy."""
    spaces = layout.OUTPUTS + 1 + max(target.tensor for target in targets)
    by_source: dict[int, list[Target]] = {}
    for target in targets:
        by_source.setdefault(id(target.rest.source), []).append(target)
    writers = [_Writer(spaces, resident)]
    for target in chain.from_iterable(by_source.values()):
        if writers[-1].room < target.rest.need:
            writers.append(_Writer(spaces, resident))
        writers[-1].add(target)
    # One slot of each kind for the whole batch, since a caller may hold only a few.
    ends = offsets_of([writer.end_upload() for writer in writers]).tolist()
    uploads = buffers.empty((ends[-1],), np.uint8)
    lengths = np.array([len(file.data) for each in writers for file in each.files], np.int64)
    files = Ragged(buffers.empty((int(lengths.sum()),), np.uint8), offsets_of(lengths), lengths)
    made, first = [], 0
    for writer, start, stop in zip(writers, ends, ends[1:], strict=False):
        own = slice(first, first := first + len(writer.files))
        part = Ragged(files.data, files.offsets[own], lengths[own])
        made.append(writer.chunk(uploads[start:stop], part))
    return made


class _Writer:
    """What is uploaded fills an arena from its start, and what is made there, from its end."""

    def __init__(self, spaces: int, resident: Array | None) -> None:
        self.files: list[File] = []
        self._places: list[tuple[int, int, int]] = []
        self._decoded: dict[int, int] = {}
        self._arrays: list[tuple[int, Array]] = []
        self._front, self._back = 0, layout.ARENA_BYTES
        self._numbers: list[float] = []
        # For each launch, where each of its tasks starts among the numbers.
        self._rounds: list[list[int]] = []
        self._round = 0
        self._resident = None if resident is None else (resident.ctypes.data, resident.nbytes)
        self._put(np.zeros(spaces, np.int64))

    @property
    def room(self) -> int:
        # Each number takes 8 bytes, and a task's start less than one more for each.
        return self._back - self._front - 9 * len(self._numbers) - 2 * _ALIGNMENT

    def _put(self, array: Array) -> int:
        self._arrays.append((at := self._front, array))
        self._front += array.nbytes + -array.nbytes % _ALIGNMENT
        return at

    def _scratch(self, nbytes: int) -> int:
        self._back -= nbytes + -nbytes % _ALIGNMENT
        return self._back

    def _new(self, height: int, width: int, channels: int) -> _Image:
        at = self._scratch(height * width * channels)
        return _Image(at, width * channels, height, width, channels, True)

    def _task(self, kind: Kind, *numbers: float) -> None:
        """It runs in the launch after that of the image's last task."""
        if self._round == len(self._rounds):
            self._rounds.append([])
        self._rounds[self._round].append(len(self._numbers))
        self._round += 1
        self._numbers += (kind.value, *numbers)

    def _pass(self, kind: Kind, image: _Image, out: _Image, *numbers: float) -> _Image:
        self._task(kind, image.address, image.pitch, out.address, *out[2:5], *numbers)
        return out

    def _in_place(self, kind: Kind, image: _Image, *numbers: float) -> _Image:
        return self._pass(kind, image, image if image.own else self._new(*image[2:5]), *numbers)

    def add(self, target: Target) -> None:
        rest, self._round = target.rest, 0
        image = self._source(rest)
        for _, work in rest.passes:
            if type(work) is Cut:
                image = self._cut(image, work, rest.reduction)
            elif type(work) is Tone:
                image = self._tone(image, work)
            elif type(work) is Blur:
                image = self._blur(image, work)
            elif type(work) is Warp:
                image = self._warp(image, work)
            elif type(work) is Erase:
                image = image if image.own else self._in_place(Kind.BLEND, image, 1, 0, _NOWHERE)
                self._erase(work, image.address, torch.uint8, image, channels_last=True)
        size = image.height * image.width * image.channels * rest.dtype.itemsize
        out = (layout.OUTPUTS + target.tensor << SPACE_BITS) + target.row * size
        steps = _steps(rest.dtype, image, target.channels_last)
        affine = _affine(rest.scale, image.channels)
        self._pass(Kind.FINISH, image, image._replace(address=out), *steps, *affine)
        for erase in rest.erased:
            self._erase(erase, out, rest.dtype, image, target.channels_last)

    def _source(self, rest: Rest) -> _Image:
        source, (top, left, height, width) = rest.source, rest.window
        if isinstance(source, Encoded):
            if id(source) not in self._decoded:
                assert source.file is not None
                self._decoded[id(source)] = at = self._new(*source.shape).address
                self._places.append((at, *source.shape[:2]))
                self.files.append(source.file)
            pitch = 3 * source.shape[1]
            at = self._decoded[id(source)] + top * pitch + 3 * left
            return _Image(at, pitch, height, width, 3, False)
        if (
            self._resident
            and 0 <= (at := source.ctypes.data - self._resident[0]) < self._resident[1]
        ):
            at += layout.RESIDENT << SPACE_BITS
            return _Image(at, source.strides[0], height, width, source.shape[2], False)
        channels = source.shape[2]
        return _Image(self._put(source), width * channels, height, width, channels, True)

    def _cut(self, image: _Image, cut: Cut, reduction: int) -> _Image:
        # Only a first pass is given a reduced image, and that is not its own making.
        box, size, support = cut.resize or (Crop(0, 0, 1, 1), (1, 1), 0)
        shrunk = reduction if not self._round else 1
        (rows, columns), (top, left, height, width) = cut.axes, (side / shrunk for side in box)
        down = *self._axis(rows), image.height, top, height, size[0]
        across = *self._axis(columns), image.width, left, width, size[1]
        out = self._new(*cut.shape, image.channels)
        return self._pass(Kind.CUT, image, out, *down, *across, support, *_colour(cut.fill))

    def _axis(self, indices: Indices) -> tuple[int, int, int]:
        if isinstance(indices, range):
            return _NOWHERE, indices.start, indices.step
        return self._put(indices.astype(np.int32)), 0, 0

    def _tone(self, image: _Image, tone: Tone) -> _Image:
        (name, amount, pillow), channels = tone, image.channels
        if name in ("brightness", "contrast"):
            total = self._put(_ZEROS[:2]) if name == "contrast" else _NOWHERE
            if name == "contrast":
                self._pass(Kind.SUM_GRAY, image, image._replace(address=total), pillow)
            return self._in_place(Kind.BLEND, image, amount, pillow, total)
        if name in ("saturation", "hue", "gray"):
            kind = Kind.TURN_HUE if name == "hue" else Kind.SATURATE
            if channels == 3:
                image = self._in_place(kind, image, 0 if name == "gray" else amount, pillow)
            if name != "gray" or amount == channels:
                return image
            out = self._new(image.height, image.width, int(amount))
            return self._pass(Kind.REPEAT_FIRST_CHANNEL, image, out, channels)
        if name == "sharpness":
            return self._pass(Kind.SHARPEN, image, self._new(*image[2:5]), amount)
        if name not in tones.BY_COUNTS:
            return self._in_place(Kind.LOOK_UP, image, self._put(_table(name, amount)), 0)
        counts = image._replace(address=self._put(_ZEROS))
        self._pass(Kind.COUNT_LEVELS, image, counts)
        tables = self._pass(
            Kind.MAKE_TABLE, counts, self._new(channels, 256, 1), name == "equalize"
        )
        return self._in_place(Kind.LOOK_UP, image, tables.address, 256)

    def _blur(self, image: _Image, blur: Blur) -> _Image:
        between = image._replace(address=self._scratch(2 * image.height * image.width * image[4]))
        self._pass(Kind.BLUR_DOWN, image, between, blur.radii[0], blur.sigma)
        out = image if image.own else self._new(*image[2:5])
        return self._pass(Kind.BLUR_ACROSS, between, out, blur.radii[1], blur.sigma)

    def _warp(self, image: _Image, warp: Warp) -> _Image:
        kind = Kind.WARP_NEAREST if warp.filter.startswith("nearest") else Kind.WARP_SMOOTH
        manner = warp.pillow, warp.filter == "bicubic", not warp.pillow and bool(warp.fill.image)
        out = self._new(*image[2:5])
        return self._pass(kind, image, out, *warp.matrix, *_colour(warp.fill.image), *manner)

    def _erase(
        self, erase: Erase, address: int, dtype: torch.dtype, like: _Image, channels_last: bool
    ) -> None:
        (top, left, height, width), steps = erase.box, _steps(dtype, like, channels_last)
        if height and width:
            values = np.ascontiguousarray(erase.values, np.float32)
            repeated = np.broadcast_to(values, (like.channels, height, width))
            corner = address + (top * steps[2] + left * steps[3]) * dtype.itemsize
            head = self._put(values), 0, corner, height, width, like.channels
            self._task(Kind.ERASE, *head, *steps, *(step // 4 for step in repeated.strides))

    def end_upload(self) -> int:
        """Its length, once the tasks are in it too."""
        starts = np.fromiter(chain.from_iterable(self._rounds), np.int32)
        self._tables = self._put(np.array(self._numbers, np.float64)), self._put(starts)
        assert self._front <= self._back
        return self._front

    def chunk(self, upload: Array, files: Ragged) -> Chunk:
        for at, array in self._arrays:
            np.ndarray(array.shape, array.dtype, upload, at)[...] = array
        files.write(file.data for file in self.files)
        decoders = pickle.dumps([file.decode for file in self.files])
        rounds = [*map(len, self._rounds)]
        return Chunk(upload, *self._tables, rounds, files, self._places, decoders)


_ZEROS = np.zeros(3 * 256, np.uint32)


def _colour(values: Colour | None) -> Iterable[int]:
    return map(int, (tuple(values or (0,)) * 3)[:3])


def _steps(dtype: torch.dtype, image: _Image, channels_last: bool) -> tuple[int, int, int, int]:
    """The type of an output, and how many values lie between its planes, rows and columns."""
    height, width, channels = image[2:5]
    apart = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return TYPES[dtype], *apart


@lru_cache(64)
def _affine(scale: Scale | None, channels: int) -> tuple[Any, ...]:
    """Three factors, three offsets, and whether to divide by the factors."""
    mean, std = (scale.mean, scale.std) if scale else ((), ())
    factors, offsets = render.affine(mean, std, 255 if scale else 1, channels)
    return *factors[:3].tolist(), *offsets[:3].tolist(), not mean


@lru_cache(256)
def _table(name: str, amount: float) -> Array:
    return tones.fixed_table(name, amount).astype(np.uint8)
