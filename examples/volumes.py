"""A 3D convolutional network, on HDF5 volumes that are preloaded on the device."""

import numpy as np
import torch
from shapes import WORK, train
from torch import nn
from torch.nn.functional import cross_entropy

import fmtbench

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for number in range(96):
        volume = rng.normal(size=(3, 24, 24, 24)).astype(np.float32)
        volume[number % 3, 6:18, 6:18, 6:18] += 2
        folder = WORK / "volumes" / f"channel{number % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", volume)

    fmtbench.convert(WORK / "volumes", WORK / "data", formats=["hdf5"])
    loader = fmtbench.Loader(fmtbench.open(WORK / "data/hdf5"), batch_size=16, preload=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(1728, 3))
    train(model, loader, lambda b: cross_entropy(model(b["image"]), b["label"]), epochs=4)
