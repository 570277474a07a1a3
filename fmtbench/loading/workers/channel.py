"""Messages between two processes: a pickle through a socket, and large arrays in shared memory."""

import io
import os
import pickle
import socket
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from fmtbench.core import buffers, forks
from fmtbench.core.buffers import Pool, Slot
from fmtbench.core.columns import Array, plain

# An array or a pickle up to this size goes through the socket, whose buffer takes several.
_INLINE_BYTES = 16 << 10
# A few arrays this large get a slot each. The rest share one, and the receiver copies them out.
_OWN_SLOT_BYTES, _OWN_SLOTS = 1 << 20, 8
# A caller who holds more of one worker's slots gets copies, so that shared memory stays bounded.
MOST_BORROWED = 16
_ALIGNMENT = 64


class _Place(NamedTuple):
    slot: int
    offset: int
    length: int
    copied_out: bool


class Channel:
    """One thread may send while another receives.

    An array in a shared slot travels as a reference. A worker's slot comes back when the caller
    lets go of it. The caller's slots are the worker's until it answers, and for that long the
    caller holds what `send` returned.
    """

    def __init__(self, connection: socket.socket, memory: Pool, in_worker: bool) -> None:
        connection.setblocking(True)
        self.connection, self._memory, self._in_worker = connection, memory, in_worker
        # Our slots that the other end has mapped, and its slots, by their owner's numbers.
        self._announced: dict[int, weakref.ref[Slot]] = {}
        self._theirs: dict[int, Slot] = {}
        forks.reset_in_forks(self)

    def send(self, message: Any) -> list[Array]:
        stream, arrays = io.BytesIO(), list[Array]()

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if len(array) <= _INLINE_BYTES and (self._in_worker or not self._slot_of(array)):
                return True
            arrays.append(array)
            return False

        _TensorPickler(stream, 5, buffer_callback=is_inline).dump(message)
        inline = stream.getvalue() if stream.tell() <= _INLINE_BYTES else None
        if inline is None:
            arrays.append(np.frombuffer(stream.getbuffer(), np.uint8))
        places, slots = self._share(arrays)
        new = [slot for slot in slots if slot.number not in self._announced]
        gone = [number for number, slot in self._announced.items() if slot() is None]
        self._announced |= {slot.number: weakref.ref(slot) for slot in new}
        for number in gone:
            del self._announced[number]
        for slot in slots if self._in_worker else ():
            slot.state.value = buffers.BORROWED
        data = pickle.dumps((inline, places, [(slot.number, slot.size) for slot in new], gone))
        self.connection.sendall(len(data).to_bytes(8) + data)
        for slot in new:
            socket.send_fds(self.connection, [b"\0"], [slot.descriptor or 0])
        return arrays

    def _slot_of(self, array: Array) -> Slot | None:
        slot = buffers.slot_at(array.ctypes.data, shareable=True) if len(array) else None
        return slot if slot and slot.state.value == buffers.RETURNED else None

    def _share(self, arrays: list[Array]) -> tuple[list[tuple[int, int, int, bool]], set[Slot]]:
        """Replaces each array that is not in shared memory with a copy that is."""
        owners = [*map(self._slot_of, arrays)]
        loose = [at for at, slot in enumerate(owners) if slot is None]
        large = [at for at in loose if self._in_worker and len(arrays[at]) >= _OWN_SLOT_BYTES]
        small = {*loose} - {*large[:_OWN_SLOTS]}
        room = sum(len(arrays[at]) + _ALIGNMENT for at in small)
        rest = self._memory.lend(room, insist=True) if small else np.empty(0, np.uint8)
        for at in loose:
            length = len(arrays[at])
            if at in small:
                copy, rest = rest[:length], rest[length + -length % _ALIGNMENT :]
            else:
                copy = self._memory.lend(length, insist=True)
            copy[:] = arrays[at]
            arrays[at], owners[at] = copy, self._slot_of(copy)
        slots = [slot for slot in owners if slot is not None]
        places = [
            (slot.number, array.ctypes.data - slot.address, len(array), at in small)
            for at, (slot, array) in enumerate(zip(slots, arrays, strict=True))
        ]
        return places, set(slots)

    def receive(self) -> tuple[Any, list[Array]]:
        """A pickle and its buffers, apart so that one which does not load leaves this in step."""
        inline, places, new, gone = pickle.loads(self._read(int.from_bytes(self._read(8))))
        for number in gone:
            del self._theirs[number]
        for number, size in new:
            self._theirs[number] = self._mapped(size)
        crowded = places and sum(bool(s.lease()) for s in self._theirs.values()) >= MOST_BORROWED
        borrowed = {number: self._borrow(self._theirs[number]) for number in {p[0] for p in places}}
        arrays = []
        for place in map(_Place._make, places):
            array = borrowed[place.slot][place.offset : place.offset + place.length]
            copied = place.copied_out or (crowded and not self._in_worker)
            arrays.append(array.copy() if copied else array)
        return arrays.pop() if inline is None else inline, arrays

    def _borrow(self, slot: Slot) -> Array:
        array = slot.lend(slot.size)
        if not self._in_worker:
            weakref.finalize(slot.lease(), _give_back, slot, forks.count()).atexit = False
        return array

    def _mapped(self, size: int) -> Slot:
        byte, descriptors, _, _ = socket.recv_fds(self.connection, 1, 1)
        if not descriptors:
            raise OSError("too many files are open") if byte else EOFError
        try:
            return Slot(size, descriptors[0])
        finally:
            os.close(descriptors[0])

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (part := self.connection.recv(length - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data

    def close(self) -> None:
        self.connection.close()
        self._theirs = {}

    reset_after_fork = close


def _give_back(slot: Slot, forks_before: int) -> None:
    # A fork made meanwhile may still read the batch, so that slot is never filled again.
    slot.state.value = buffers.RETURNED if forks.count() == forks_before else buffers.RETIRED


class _TensorPickler(pickle.Pickler):
    """Sends a tensor as an array in memory order, which is the only kind pickle leaves uncopied."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            # numpy has no bfloat16.
            array = (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
        except (TypeError, RuntimeError):  # Sparse, or on a device, or with a gradient.
            return NotImplemented
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        back = [*map(order.index, range(array.ndim))]
        return _tensor, (plain(array.transpose(order)), back, value.dtype == torch.bfloat16)


def _tensor(array: Array, order: list[int], bfloat16: bool) -> torch.Tensor:
    tensor = torch.from_numpy(array.transpose(order))
    return tensor.view(torch.bfloat16) if bfloat16 else tensor
