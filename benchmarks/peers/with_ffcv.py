import io
import os
from pathlib import Path

import numpy as np
from ffcv.fields import IntField, RGBImageField, decoders, rgb_image
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor
from ffcv.writer import DatasetWriter
from PIL import Image

PACKAGE = "ffcv"
# Its docs advise the first for data that fits in memory, and the second for data that does not.
ORDERS = {"random": "global", "quasi-random": "partial"}
SETTINGS = [{"workers": workers} for workers in sorted({1, os.cpu_count()})]


class Files:
    def __init__(self, files, raw):
        self.files, self.raw = files, raw

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        return Image.open(file).convert("RGB") if self.raw else Path(file).read_bytes(), index


def store_as_it_is(self, destination, data, malloc):
    """FFCV would encode each JPEG afresh, and then not decode the same bytes as the others."""
    destination["mode"] = rgb_image.IMAGE_MODES["jpg"]
    destination["width"], destination["height"] = Image.open(io.BytesIO(data)).size
    destination["data_ptr"], storage = malloc(len(data))
    storage[:] = np.frombuffer(data, np.uint8)


def convert(files, out, raw):
    out.mkdir()
    image = RGBImageField(write_mode="raw")
    if not raw:
        image.encode = store_as_it_is.__get__(image)
    writer = DatasetWriter(
        str(out / "data.beton"), {"image": image, "label": IntField()}, num_workers=os.cpu_count()
    )
    writer.from_indexed_dataset(Files(files, raw))


def whole(height, width, scale, ratio):
    return 0, 0, height, width


class WholeImageDecoder(rgb_image.ResizedCropRGBImageDecoder):
    scale = ratio = (1.0, 1.0)
    get_crop_generator = staticmethod(whole)


def loader(path, work, order, workers):
    steps = {
        "resize": [WholeImageDecoder((224, 224))],
        "crop": [decoders.RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()],
    }.get(work["geometry"], [decoders.SimpleRGBImageDecoder()])
    batches = Loader(
        str(path / "data.beton"),
        batch_size=128,
        num_workers=workers,
        order=OrderOption.RANDOM if order == "random" else OrderOption.QUASI_RANDOM,
        os_cache=order == "random",
        drop_last=False,
        pipelines={"image": [*steps, ToTensor()], "label": [decoders.IntDecoder(), ToTensor()]},
    )
    return lambda: iter(batches)
