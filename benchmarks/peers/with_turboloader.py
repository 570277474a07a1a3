import os
import tarfile

import turboloader
from PIL import Image

PACKAGE = "turboloader"
ORDERS = {"shuffled": "global"}
# Antialiasing is off, as is its default. Channels can come last only from raw pixels.
SETTINGS = [{"channels_last": False}, {"channels_last": True}]


def convert(files, out, raw):
    out.mkdir()
    with tarfile.open(out / "data.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for place, file in enumerate(files):
            archive.add(file, f"{place:07d}.jpg")
    if raw:
        side = Image.open(files[0]).width
        turboloader.preprocess_to_tbl(str(out / "data.tar"), out / "data.tbl", image_size=side)
        (out / "data.tar").unlink()


def loader(path, work, order, channels_last):
    size, crop = (224 if work["geometry"] else 64), work["geometry"] == "crop"
    if (path / "data.tbl").exists():
        batches = turboloader.TblRawImageLoader(
            path / "data.tbl",
            128,
            image_size=size,
            train_aug=crop,
            hflip_prob=0.5 * crop,
            channels_last=channels_last,
        )
    else:
        batches = turboloader.DataLoader(
            str(path / "data.tar"),
            128,
            num_workers=os.cpu_count(),
            shuffle=True,
            image_size=size,
            output_format="pytorch",
            train_aug=crop,
            transform=turboloader.ImageNetNormalize(),
        )
    epochs = iter(range(10**9))

    def epoch():
        batches.set_epoch(next(epochs))
        return ((images, about["indices"]) for images, about in batches)

    return epoch
