"""Stand-ins for tensors whose last steps are left to the device.

A program returns one in place of its result. Stacking them gives another, which the loader sends
on. Any other use makes the pixels there and then, on the CPU, so the user's code sees a tensor.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils.collate import default_collate_fn_map

from fmtbench.transforms import batching, cpu
from fmtbench.transforms.picture import Picture
from fmtbench.transforms.rest import Rest, rest_of

_T: Any = torch.Tensor
_NEED_NO_PIXELS = {_T.size, _T.dim, _T.numel, _T.__len__, _T.is_floating_point} | {
    getattr(_T, name).__get__ for name in ("dtype", "device", "requires_grad")
}


class Pending(torch.Tensor):
    """It has no memory, so nothing can read pixels that have not been made."""

    # The class of what it stands for.
    kind: ClassVar[Any] = torch.Tensor
    # One for each image, until its pixels are made.
    rests: Sequence[Rest] = ()
    channels_last = False
    _shape: torch.Size
    _made: torch.Tensor | None = None

    @classmethod
    def of(cls, rests: Sequence[Rest], shape: Sequence[int], channels_last: bool) -> "Pending":
        new: Pending = _T._make_wrapper_subclass(cls, shape, dtype=rests[0].dtype)
        new.rests, new.channels_last, new._shape = rests, channels_last, torch.Size(shape)
        return new

    # torchvision's classes would answer these two from the stand-in, even once it is made.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape if self.rests else self.made().shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def on_the_cpu(self) -> torch.Tensor:
        images = [rest.on_the_cpu(self.channels_last) for rest in self.rests]
        if len(self._shape) == 3:
            return images[0]
        order = (1, 2, 0) if self.channels_last else (0, 1, 2)
        stacked = torch.stack([image.permute(order) for image in images])
        return (stacked.permute(0, 3, 1, 2) if self.channels_last else stacked).view(self._shape)

    def made(self) -> torch.Tensor:
        if self._made is None:
            # Without rests, other code has given a real tensor this class, as torchvision does.
            with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
                tensor = self.on_the_cpu() if self.rests else self
                self._made, self.rests = _T.as_subclass(tensor, self.kind), ()
        return self._made

    def as_subclass(self, cls: Any) -> Any:
        return self.made().as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_PIXELS and args[0].rests:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        lazy = _LAZY[func](*args, **kwargs or {}) if func in _LAZY else None
        return cls.__torch_dispatch__(func, types, args, kwargs) if lazy is None else lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Pending, Pending.made, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_pending(value: object) -> bool:
    return isinstance(value, Pending) and bool(value.rests)


def _stacked(tensors: Sequence[Any], dim: int = 0, out: object = None) -> Pending | None:
    if dim or out is not None or not all(map(is_pending, tensors)):
        return None
    if len({(each._shape, each.rests[0].scale) for each in tensors}) > 1:
        return None
    rests, first = [rest for each in tensors for rest in each.rests], tensors[0]
    return Pending.of(rests, (len(tensors), *first._shape), first.channels_last)


def _laid_out(tensor: Any, memory_format: object = torch.contiguous_format) -> Pending | None:
    if not is_pending(tensor) or len(tensor._shape) != 4:
        return None
    tensor.channels_last = memory_format == torch.channels_last
    pending: Pending = tensor
    return pending


_LAZY: dict[Any, Any] = {torch.stack: _stacked, _T.contiguous: _laid_out}


@cache
def _class_for(kind: type) -> type[Pending]:
    made = Pending if kind is torch.Tensor else type("Pending", (Pending, kind), {"kind": kind})
    # In a worker, torch's own way asks the first tensor for its storage.
    default_collate_fn_map[made] = lambda batch, **_: torch.stack(batch)
    return made


def tensor(picture: Picture, channels_last: bool, final: bool, kind: Any = torch.Tensor) -> Any:
    """As `render.tensor`, of this class. A `final` one may be left to the device."""
    batch = batching.current() if final else None
    if batch and batch.deferral and (rest := rest_of(picture, batch.deferral)):
        return _class_for(kind).of([rest], (picture.channels, *picture.size), channels_last)
    made = cpu.render.tensor(picture, channels_last, final)
    return made if kind is torch.Tensor else made.as_subclass(kind)
