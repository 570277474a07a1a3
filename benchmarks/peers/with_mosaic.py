import os
from functools import cache, partial
from multiprocessing import Pool

import torch
from decoding import decoded, stored
from streaming import MDSWriter, StreamingDataset

PACKAGE = "mosaicml-streaming"
ORDERS = {"py1e": "partial"}
# Once it has been read with no workers, a process can no longer fork any.
SETTINGS = [{"workers": workers} for workers in (os.cpu_count(), 4 * os.cpu_count())]


def convert(files, out, raw):
    columns = {"image": "bytes", "label": "int"}
    with Pool(os.cpu_count()) as pool, MDSWriter(out=str(out), columns=columns) as writer:
        for place, image in enumerate(pool.imap(partial(stored, raw=raw), files, 256)):
            writer.write({"image": image, "label": place})


class Samples(StreamingDataset):
    def get_item(self, *arguments, **options):
        sample = super().get_item(*arguments, **options)
        return decoded(sample["image"], self.work), sample["label"]


@cache
def _samples(path):
    """A process may open a folder only once."""
    return Samples(local=str(path), shuffle=True, batch_size=128)


def loader(path, work, order, workers):
    def epoch():
        _samples(path).work = work
        return iter(torch.utils.data.DataLoader(_samples(path), 128, num_workers=workers))

    return epoch
