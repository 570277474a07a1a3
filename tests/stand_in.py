"""A GPU for machines that have none, with the real kernel and the real decoding library."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from fmtbench.loading import device, loader
from fmtbench.transforms.cuda import decoder, driver

_CHECKED = (
    "-fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0 "
    "--param asan-stack=0 --param asan-globals=0"
)


@functools.cache
def kernel():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(driver.source())
        build = f"g++ -O1 -fPIC -shared -Wall -Werror {_CHECKED}".split()
        shim = Path(__file__).with_suffix(".cpp")
        subprocess.run([*build, "-I", folder, shim, "-o", f"{folder}/kernel.so"], check=True)
        launch = ctypes.CDLL(f"{folder}/kernel.so").launch
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 6, ctypes.c_long
    return launch


cpu_decoder = functools.cache(lambda: decoder.Decoder(None))


class LazyCuda:
    """A GPU at its most hostile: work is done only once something waits for it.

    Its decoder alone writes at once, whatever is queued, as a JPEG engine does.
    """

    def __init__(self, can_lock=True):
        self.queued, self.done, self.staged, self.claimed = [], 0, [], []
        self.can_lock, self.locked, self.lockings = can_lock, {}, 0
        self.follows_workers, self.lock = False, threading.Lock()
        self.launches, self.decoded, self.uploaded_bytes, self.allocated = 0, 0, 0, []
        # Gives the starts and ends of all that the next launch may touch.
        self.bounds = list

    def working(self):
        return nullcontext()

    def pinned(self, tensor):
        # With the same strides, as torch pins.
        self.staged.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype))
        self.staged[-1].copy_(tensor)
        return self.staged[-1]

    def page_lock(self, address, size):
        assert address not in self.locked
        self.lockings += 1
        self.locked |= {address: size} if self.can_lock else {}
        return self.can_lock

    def page_unlock(self, address):
        del self.locked[address]

    def upload(self, pinned):
        self.upload_into(pinned, target := torch.full_like(pinned, 77))
        return target

    def upload_into(self, pinned, target):
        address = pinned.data_ptr()
        locked = any(0 <= address - start < size for start, size in [*self.locked.items()])
        assert locked or any(pinned is each for each in self.staged)
        self.uploaded_bytes += pinned.nbytes
        if pinned.nbytes:
            # By its address alone, as the bus sees it, so that this keeps no slot from returning.
            memory = (ctypes.c_uint8 * pinned.nbytes).from_address(address)
            source = torch.frombuffer(memory, dtype=pinned.dtype)
            source = source.as_strided(pinned.shape, pinned.stride())
            self.queued.append(functools.partial(target.copy_, source))

    def download(self, tensor):
        self.mark_uploads().synchronize()
        return tensor.clone()

    def empty(self, shape, dtype):
        # Held, since a real one's memory outlasts the work that is queued on it.
        self.allocated.append(torch.empty(shape, dtype=dtype))
        self.allocated[-1].view(-1)[: 1 << 20] = 77
        return self.allocated[-1]

    def decode(self, files, places):
        self.decoded += len(files)
        return cpu_decoder().decode(files, places, 0)

    def launch(self, tasks, *addresses):
        def run(bounds=np.array(sorted(self.bounds()), np.uint64)):  # noqa: B008
            strays = kernel()(tasks, *addresses, bounds.ctypes.data, len(bounds))
            assert not strays, f"{strays} accesses were out of bounds"

        self.launches += 1
        self.queued.append(run)

    def mark_uploads(self):
        return LazyEvent(self, len(self.queued))

    def follow_default_stream(self):
        self.follows_workers = True

    def wait_for(self, event):
        event.synchronize()

    def claim(self, tensor):
        self.claimed.append(tensor)
        return tensor


class LazyEvent:
    def __init__(self, cuda, position):
        self.cuda, self.position = cuda, position

    def query(self):
        return self.cuda.done >= self.position

    def synchronize(self):
        with self.cuda.lock:
            while self.cuda.done < self.position:
                self.cuda.done += 1
                self.cuda.queued[self.cuda.done - 1]()


def as_gpu(monkeypatch):
    cuda = LazyCuda()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(device, "Cuda", lambda _: cuda)
    monkeypatch.setattr(loader, "copy_to", lambda images, _: torch.from_numpy(images.copy()))
    return cuda
