"""A run of crops, flips and paddings around one resize, done in a single pass over the pixels."""

from functools import lru_cache

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.images.geometry import Part, reduction_for
from fmtbench.transforms.actions import Action, Colour, Crop, Flip, Pad, Resize, Size
from fmtbench.transforms.cpu import resample

Indices = range | Array


class Cut:
    """It holds, for each row and column of the result, which one it is of the resized box."""

    def __init__(self, size: Size, of_mask: bool) -> None:
        self.steps: list[str] = []
        self._size, self._of_mask = size, of_mask
        self.axes: list[Indices] = [range(size[0]), range(size[1])]
        # If it blends pixels: the box to resize, its new size, and the filter's support.
        self.resize: tuple[Crop, Size, int] | None = None
        self._exact = False
        # Of the places whose index is -1.
        self.fill: Colour | None = None

    @property
    def shape(self) -> Size:
        return len(self.axes[0]), len(self.axes[1])

    def takes(self, step: str, action: Action) -> bool:
        """Whether the action has become part of this pass."""
        rows, columns = self.axes
        if type(action) is Crop:
            top, left, height, width = action
            self.axes = [rows[top : top + height], columns[left : left + width]]
        elif type(action) is Flip:
            self.axes[action.axis] = self.axes[action.axis][::-1]
        elif type(action) is Pad and self.fill is None:
            self._pad(action)
        elif type(action) is not Resize or not self._resized(action):
            return False
        self.steps.append(step)
        return True

    def _pad(self, pad: Pad) -> None:
        options = {"constant_values": -1} if pad.mode == "constant" else {}
        each = zip(self.axes, pad.margins, strict=True)
        self.axes = [np.pad(_array(axis), ends, pad.mode, **options) for axis, ends in each]  # type: ignore[call-overload]
        if options:
            self.fill = (pad.fill.mask,) if self._of_mask else pad.fill.image or (0,)

    def _resized(self, resize: Resize) -> bool:
        name, (rows, columns) = resize.mask_filter if self._of_mask else resize.filter, self.axes
        if name not in resample.SUPPORTS:
            each = zip(self.axes, resize.size, strict=True)
            self.axes = [_array(axis)[_nearest(name, len(axis), new)] for axis, new in each]
        elif self.resize is None and type(rows) is range and type(columns) is range:
            box = Crop(min(rows[0], rows[-1]), min(columns[0], columns[-1]), *self.shape)
            self.resize, self._exact = (box, resize.size, resample.SUPPORTS[name]), resize.exact
            self.axes = [
                range(resize.size[0])[:: rows.step],
                range(resize.size[1])[:: columns.step],
            ]
        else:
            return False
        return True

    def needs(self) -> Part:
        """What it reads of the source, and by how much a decoder may shrink that."""
        if self.resize is None:
            (top, bottom), (left, right) = map(_span, self.axes, self._size)
            return Part((top, left, bottom - top, right - left), 1)
        box, size, _ = self.resize
        return Part(box, reduction_for(box[2:], size))

    def within(self, reduction: int) -> Crop:
        """The part that it reads of a source so shrunk. It then counts from that part's corner."""
        if self.resize is None:
            spans = [*map(_span, self.axes, self._size)]
            self.axes = [_shifted(axis, s[0]) for axis, s in zip(self.axes, spans, strict=True)]
        else:
            (top, left, height, width), size, support = self.resize
            ends = ((top, top + height), (left, left + width))
            spans = [(low // reduction, -(-high // reduction)) for low, high in ends]
            self.resize = Crop(top % reduction, left % reduction, height, width), size, support
        (top, bottom), (left, right) = spans
        return Crop(top, left, bottom - top, right - left)

    @property
    def blends(self) -> bool:
        return self.resize is not None

    def __call__(self, source: Array, reduction: int, out: Array | None) -> Array:
        """`source` is H x W x C and contiguous, and if it blends, of uint8 or float32."""
        rows, columns = map(_array, self.axes)
        channels, flat = source.shape[2], source.reshape(len(source), -1)
        if out is None:
            out = np.empty((len(rows), len(columns), channels), source.dtype)
        target = out.reshape(len(rows), -1)
        if self.resize is None:
            fill = np.empty(channels, source.dtype)
            fill[:] = self.fill or 0
            as_bytes = (
                flat.view(np.uint8),
                rows,
                columns,
                fill.view(np.uint8),
                target.view(np.uint8),
            )
            resample.pick(*as_bytes)
            return out
        box, size, support = self.resize
        shrunk = [side / reduction for side in box]
        resample.resize(flat, channels, *shrunk, *size, rows, columns, support, self._exact, target)
        if self.fill is not None:
            out[rows < 0] = out[:, columns < 0] = self.fill
        return out


def _span(indices: Indices, length: int) -> tuple[int, int]:
    if isinstance(indices, range):
        return min(indices[0], indices[-1]), max(indices[0], indices[-1]) + 1
    return 0, length


def _shifted(indices: Indices, by: int) -> Indices:
    if isinstance(indices, range):
        return range(indices.start - by, indices.stop - by, indices.step)
    return indices


def _array(indices: Indices) -> Array:
    return _counted(indices) if isinstance(indices, range) else np.ascontiguousarray(indices)


@lru_cache(64)
def _counted(indices: range) -> Array:
    array = np.arange(indices.start, indices.stop, indices.step)
    array.flags.writeable = False
    return array


def _nearest(name: str, old: int, new: int) -> Array:
    """With each library's own arithmetic, since a tie may round either way."""
    if name == "nearest-pillow":
        places = np.cumsum(np.r_[0.5, np.ones(new - 1)] * (old / new))
    else:
        centres = np.arange(new, dtype=np.float32) + np.float32(name == "nearest-exact") / 2
        places = centres * (np.float32(old) / np.float32(new))
    indices: Array = np.minimum(places.astype(np.int64), old - 1)
    return indices
