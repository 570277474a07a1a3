"""For the peers that leave decoding to their users: torchvision's, on uint8 tensors."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

SETTINGS = [{"workers": workers} for workers in (0, os.cpu_count(), 4 * os.cpu_count())]
_STEPS = {
    "resize": v2.Resize((224, 224)),
    "crop": v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]),
}
# Its own threads do not help with so small a job, and would hang the workers that fork later.
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The given buffer is not writable|This DataLoader will create")


def stored(file, raw):
    return np.asarray(Image.open(file).convert("RGB")).tobytes() if raw else Path(file).read_bytes()


def decoded(data, work):
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    if work["raw"]:
        return tensor.view(64, 64, 3)
    image = decode_jpeg(tensor)
    # Channels last, as it was decoded, so that stacking does not have to transpose.
    return (_STEPS[work["geometry"]](image) if work["geometry"] else image).permute(1, 2, 0)


def staffed(workers):
    return {"num_workers": workers, "persistent_workers": workers > 0}
