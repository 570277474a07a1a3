"""What torchvision calls `train` and `eval`, and a Dataset of a user's own."""

from pathlib import Path

import torch
from PIL import Image
from torchvision import transforms as T

FLOATS = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]

train = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *FLOATS])
eval = T.Compose([T.Resize(256), T.CenterCrop(224), *FLOATS])


class Photos(torch.utils.data.Dataset):
    def __init__(self, root):
        self.paths = sorted(Path(root).glob("*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return train(Image.open(self.paths[index]).convert("RGB")), index
