"""A heavy transform of a user's, and what torchvision calls `train` and `eval`."""

from torchvision import transforms as T

FLOATS = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
CROP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]

train = T.Compose(CROP + FLOATS)
eval = T.Compose([T.Resize(256), T.CenterCrop(224), *FLOATS])
heavy = T.Compose([*CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandAugment(), *FLOATS])
