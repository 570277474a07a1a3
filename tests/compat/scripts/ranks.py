"""A rank that is spawned and that spawns its worker. Each says how its image was opened."""

import sys

import torch
from PIL import Image


class Photo(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, type(Image.open(sys.argv[1]).convert("RGB")).__name__


def rank(number):
    sampler = torch.utils.data.DistributedSampler(Photo(), 2, number, shuffle=False)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    print([*torch.utils.data.DataLoader(Photo(), None, sampler=sampler, **options)], flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(rank)
