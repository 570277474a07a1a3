"""Runs one contender in its own environment, answering a line of JSON with a line of JSON.

A contender is a module with:
- `convert(files, out, raw)`, which stores the files in order, each labelled with its position;
- `ORDERS`, its ways to shuffle, each "global" or "partial", and `SETTINGS`, to choose among;
- `loader(path, work, order, **settings)`, which gives a function that starts an epoch of
  (images, labels). `work` says whether the files are `raw`, whether batches are normalised
  `floats`, and the `geometry`: "resize", "crop" or none.
"""

import ctypes
import faulthandler
import gc
import importlib
import json
import mmap
import os
import sys
from importlib.metadata import version
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

PATIENCE_SECONDS = 150


class Contender:
    def __init__(self, module):
        self.module, self.loaders = importlib.import_module(module), {}

    def describe(self):
        module = self.module
        return {
            "orders": module.ORDERS,
            "settings": module.SETTINGS,
            "version": version(module.PACKAGE),
        }

    def convert(self, listing, out, raw, **options):
        files, start = Path(listing).read_text().splitlines(), perf_counter()
        self.module.convert(files, Path(out), raw, **options)
        os.sync()
        return perf_counter() - start

    def epoch(self, path, work, order, settings, seconds=None, keep=None):
        """A whole one, unless `seconds` cuts it short. `keep` is a file for its first batch."""
        key = json.dumps([path, work, order, settings])
        if key not in self.loaders:
            self.loaders[key] = self.module.loader(Path(path), work, order, **settings)
        # Workers finish their batches side by side, so only whole rounds of them show a rate.
        batches, arrivals, start, workers = [], [], perf_counter(), settings.get("workers") or 1
        cpu = process_time()
        for images, labels in (epoch := self.loaders[key]()):
            if keep and not batches:
                np.save(keep, np.asarray(images))
            batches.append(np.asarray(labels).flatten())
            arrivals.append(perf_counter())
            if (
                seconds
                and len(batches) % workers == 0
                and arrivals[-1] - arrivals[workers - 1] > seconds
            ):
                break
        end, cpu = perf_counter(), process_time() - cpu
        getattr(epoch, "close", gc.collect)()
        return {
            "seconds": end - start,
            "first_batch_seconds": arrivals[0] - start,
            "batch_cpu_seconds": cpu / len(batches),
            "steady_rate": sum(map(len, batches[workers:]))
            / (arrivals[-1] - arrivals[workers - 1] or 1),
            "batches": [batch.tolist() for batch in batches],
        }

    def forget(self):
        self.loaders.clear()
        gc.collect()

    def unmap(self, folder):
        """Pages that a process has mapped cannot be evicted."""
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        for line in Path("/proc/self/maps").read_text().splitlines():
            if folder in line:
                start, stop = (int(address, 16) for address in line.split()[0].split("-"))
                madvise(start, stop - start, mmap.MADV_DONTNEED)


if __name__ == "__main__":
    # Whatever a library prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contender = Contender(sys.argv[1])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        print(json.dumps(getattr(contender, method)(**arguments)), file=answers, flush=True)
        faulthandler.cancel_dump_traceback_later()
