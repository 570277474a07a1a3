"""Decoding JPEG files with nvImageCodec, into memory that is ours."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from fmtbench.core import forks
from fmtbench.core.columns import Array

_LIBRARY = "nvidia.nvimgcodec"
# Colour is upsampled as libjpeg does it. Where a GPU has no JPEG engine, its cores read the bits.
_OPTIONS = ":fancy_upsampling=1 nvjpeg_cuda_decoder:hybrid_huffman_threshold=0"


def is_installed() -> bool:
    return find_spec("nvidia") is not None and find_spec(_LIBRARY) is not None


@contextmanager
def _without_stderr() -> Iterator[None]:
    sys.stderr.flush()
    with tempfile.TemporaryFile() as nowhere, os.fdopen(os.dup(2)) as before:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(before.fileno(), 2)


class Decoder:
    def __init__(self, index: int | None) -> None:
        """For the GPU of this number. None is for the CPU, where the library can be tested."""
        # It would print errors for each codec whose wheel is absent.
        with forks.postponed(), _without_stderr():
            self._library = library = import_module(_LIBRARY)
        # On a GPU it gets no CPU to fall back on: its own hides damage, and ours names the file.
        kinds = ["CPU_ONLY"] if index is None else ["HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU"]
        backends = [library.Backend(getattr(library.BackendKind, kind)) for kind in kinds]
        device = library.NVIMGCODEC_DEVICE_CPU_ONLY if index is None else index
        # With one thread it works in its caller's, which keeps out of the way of graph captures.
        self._decoder = library.Decoder(device, 1, backends, _OPTIONS)
        self._interface = "__array_interface__" if index is None else "__cuda_array_interface__"
        self._options = library.DecodeParams(apply_exif_orientation=False)
        self._lock = forks.Lock()
        forks.keep_in_forks(self)

    def decode(
        self, files: Sequence[Array], places: Sequence[tuple[int, int, int]], stream: int
    ) -> tuple[list[int], Any]:
        """Each to an address, height and width. Gives which it refused, and what must be held.

        It may write at once, whatever is queued on the stream. What is queued later waits for it.
        """
        library, common = self._library, {"typestr": "|u1", "version": 3}
        targets = (
            {self._interface: {"data": (address, False), "shape": (height, width, 3), **common}}
            for address, height, width in places
        )
        with self._lock, forks.postponed():
            images = library.as_images([SimpleNamespace(**each) for each in targets], stream)
            codes = [*map(library.CodeStream, files)]
            done = self._decoder.decode(
                codes, images=images, params=self._options, cuda_stream=stream
            )
        return [at for at, image in enumerate(done) if image is None], (files, codes, images)
