import io
import os
import tarfile
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from PIL import Image

PACKAGE = "nvidia-dali-cuda120"
ORDERS = {"tar with a buffer": "partial"}
# Its docs advise against mapping on network storage.
SETTINGS = [{"mapped": True}, {"mapped": False}]
BUFFER = 8192


def _stored(file, raw):
    return np.asarray(Image.open(file).convert("RGB")).tobytes() if raw else Path(file).read_bytes()


def convert(files, out, raw):
    """A WebDataset shard, with the index that DALI's wds2idx would make."""
    out.mkdir()
    lines = [f"v1.2 {len(files)}"]
    with Pool(os.cpu_count()) as pool, tarfile.open(out / "data.tar", "w") as archive:
        for place, image in enumerate(pool.imap(partial(_stored, raw=raw), files, 256)):
            words = []
            for suffix, data in (("image", image), ("label", np.int64(place).tobytes())):
                member = tarfile.TarInfo(f"{place}.{suffix}")
                member.size = len(data)
                words.append(f"{suffix} {archive.offset + 512} {len(data)} {member.name}")
                archive.addfile(member, io.BytesIO(data))
            lines.append(" ".join(words))
    (out / "data.idx").write_text("\n".join(lines) + "\n")


@pipeline_def(batch_size=128, device_id=None)
def _pipeline(path, work, count, mapped):
    data, labels = fn.readers.webdataset(
        paths=[str(path / "data.tar")],
        index_paths=[str(path / "data.idx")],
        ext=["image", "label"],
        dtypes=[types.UINT8, types.INT64],
        random_shuffle=True,
        initial_fill=min(BUFFER, count // 4),
        pad_last_batch=True,
        dont_use_mmap=not mapped,
        tensor_init_bytes=4096,
    )
    if work["raw"]:
        return fn.reshape(data, shape=[64, 64, 3]), labels
    if work["geometry"] == "crop":
        crops = fn.decoders.image_random_crop(data, random_area=[0.08, 1])
        return fn.flip(fn.resize(crops, size=[224, 224]), horizontal=fn.random.coin_flip()), labels
    images = fn.decoders.image(data)
    return fn.resize(images, size=[224, 224]) if work["geometry"] else images, labels


def loader(path, work, order, mapped):
    count = int((path / "data.idx").read_text().split(maxsplit=2)[1])

    def epoch():
        # Afresh, or it would have read the start of this epoch before the clock began.
        pipeline = _pipeline(path, work, count, mapped, num_threads=os.cpu_count())
        pipeline.build()
        for first in range(0, count, 128):
            yield [each.as_array()[: count - first] for each in pipeline.run()]

    return epoch
