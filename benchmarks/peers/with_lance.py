import os
from functools import cache, partial
from multiprocessing import get_context

import lance
import pyarrow
import torch
from decoding import SETTINGS as SETTINGS
from decoding import decoded, staffed, stored

PACKAGE = "pylance"
ORDERS = {"take": "global"}


def convert(files, out, raw):
    with get_context("fork").Pool(os.cpu_count()) as pool:
        images = pool.map(partial(stored, raw=raw), files, 256)
    column = pyarrow.array(images, pyarrow.binary(len(images[0]) if raw else -1))
    lance.write_dataset(pyarrow.table({"image": column, "label": range(len(files))}), out)


_open = cache(lance.dataset)


class Samples:
    """One `take` for each batch, as Lance's own map-style dataset does."""

    def __init__(self, path, work):
        self.path, self.work = path, work

    def __len__(self):
        return _open(self.path).count_rows()

    def __getitems__(self, indices):
        rows = _open(self.path).take(indices).to_pydict()
        images = (decoded(data, self.work) for data in rows["image"])
        return [*zip(images, rows["label"], strict=True)]


def loader(path, work, order, workers):
    # Lance is not safe to fork.
    get_context("forkserver").set_forkserver_preload([__name__])
    context = {"multiprocessing_context": "forkserver"} if workers else {}
    batches = torch.utils.data.DataLoader(
        Samples(str(path), work), 128, True, **staffed(workers), **context
    )
    return lambda: iter(batches)
