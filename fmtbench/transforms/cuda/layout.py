"""What workers, the device stage and the kernel agree on."""

from enum import IntEnum
from typing import NamedTuple

import torch

from fmtbench.core.columns import Array
from fmtbench.core.ragged import Ragged

# Each is a function of `kernels.cu`.
Kind = IntEnum(
    "Kind",
    "CUT SUM_GRAY BLEND SATURATE TURN_HUE REPEAT_FIRST_CHANNEL COUNT_LEVELS MAKE_TABLE LOOK_UP "
    "SHARPEN BLUR_DOWN BLUR_ACROSS WARP_NEAREST WARP_SMOOTH ERASE FINISH",
)
# What a batch's images can be made of.
TYPES = {torch.uint8: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
# A task's pixels are shared among this many blocks, of this many threads.
BLOCKS, THREADS = 16, 256

# An address is a space's number, and below these bits, an offset. The spaces are the arena, the
# preloaded images, and then each of the batch's tensors.
SPACE_BITS = 40
ARENA, RESIDENT, OUTPUTS = range(3)
# The memory in which a chunk of a batch is decoded and worked on.
ARENA_BYTES = 128 << 20


class Chunk(NamedTuple):
    """As many images as fit in one arena."""

    # It goes to the start of the arena, and begins with room for the address of each space.
    upload: Array
    numbers_at: int
    starts_at: int
    # The number of tasks in each launch.
    rounds: list[int]
    # JPEG files, and the offset, height and width at which each is to be decoded.
    files: Ragged
    places: list[tuple[int, int, int]]
    # A pickled list of each file's `decode`, which is seldom needed.
    decoders: bytes
