import os
from functools import partial

import litdata
from decoding import SETTINGS as SETTINGS
from decoding import decoded, stored

PACKAGE = "litdata"
ORDERS = {"chunks": "partial"}


def _sample(item, raw):
    return stored(item[1], raw), item[0]


def convert(files, out, raw):
    litdata.optimize(
        partial(_sample, raw=raw),
        [*enumerate(files)],
        str(out),
        chunk_bytes="64MB",
        num_workers=os.cpu_count(),
        reorder_files=False,
        start_method="fork",
    )


def _decoded(sample, work):
    return decoded(sample[0], work), sample[1]


def loader(path, work, order, workers):
    def epoch():
        # Afresh, since a loader that was left in the middle of an epoch would resume it.
        samples = litdata.StreamingDataset(
            str(path), shuffle=True, drop_last=False, transform=partial(_decoded, work=work)
        )
        return iter(litdata.StreamingDataLoader(samples, batch_size=128, num_workers=workers))

    return epoch
