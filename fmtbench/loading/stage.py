"""The device stage: decoding a batch, and running its tasks, on the loader's own stream."""

import pickle
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import plain
from fmtbench.loading.deferred import Staged
from fmtbench.loading.device import CudaCopier
from fmtbench.transforms.cuda import layout
from fmtbench.transforms.cuda.layout import Chunk

# One is filled while the other is worked on.
ARENAS = 2


@dataclass
class _Arena:
    memory: torch.Tensor
    # The end of the last work on it, and what that work reads of the host's memory.
    free: Any
    held: object = None

    def wait(self) -> None:
        """On the host, since a GPU's JPEG engine writes without waiting for any stream."""
        self.free.synchronize()


class Stage:
    """Its memory is the arenas, whatever the batch: larger ones come in more chunks."""

    def __init__(self, copier: CudaCopier, resident: torch.Tensor | None) -> None:
        self._copier, self._cuda, self._resident = copier, copier.cuda, resident
        memory = [self._cuda.empty((layout.ARENA_BYTES,), torch.uint8) for _ in range(ARENAS)]
        # torch may have recycled it from work that is still queued.
        self._arenas = deque(_Arena(each, self._cuda.mark_uploads()) for each in memory)

    def run(self, staged: Staged) -> list[torch.Tensor]:
        """The batch's images, which are ready once the stream has come this far."""
        stored = [self._cuda.empty(each.stored_shape, each.dtype) for each in staged.outputs]
        resident = 0 if self._resident is None else self._resident.data_ptr()
        for chunk in staged.chunks:
            self._arenas.rotate()
            arena = self._arenas[0]
            arena.wait()
            spaces = [arena.memory.data_ptr(), resident, *(each.data_ptr() for each in stored)]
            try:
                self._run(chunk, arena, spaces)
            finally:
                arena.free = self._cuda.mark_uploads()
        return [output.shaped(each) for output, each in zip(staged.outputs, stored, strict=True)]

    def _run(self, chunk: Chunk, arena: _Arena, spaces: list[int]) -> None:
        cuda, base, upload = self._cuda, spaces[layout.ARENA], plain(chunk.upload)
        upload[: 8 * len(spaces)].view(np.int64)[:] = spaces
        arena.held = held = [self._copier.pinned(torch.from_numpy(upload))]
        cuda.upload_into(held[0], arena.memory[: len(upload)])
        if chunk.places:
            files = [np.frombuffer(view, np.uint8) for view in chunk.files.views()]
            refused, objects = cuda.decode(
                files, [(base + at, *size) for at, *size in chunk.places]
            )
            held.append(objects)
            decoders = pickle.loads(chunk.decoders) if refused else []
            for number in refused:
                pixels = plain(decoders[number](files[number].tobytes())).reshape(-1)
                # The decoder may still be writing what it has given up on.
                cuda.mark_uploads().synchronize()
                held.append(self._copier.pinned(torch.from_numpy(pixels)))
                cuda.upload_into(held[-1], arena.memory[chunk.places[number][0] :][: len(pixels)])
        starts = base + chunk.starts_at
        for tasks in chunk.rounds:
            cuda.launch(tasks, base, base + chunk.numbers_at, starts)
            starts += 4 * tasks

    def close(self) -> None:
        for arena in self._arenas:
            arena.wait()
