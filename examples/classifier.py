"""A classifier, with augmentation that is fused with JPEG decoding."""

from shapes import WORK, draw_shapes, small_network, train
from torch.nn.functional import cross_entropy

import fmtbench
from fmtbench.transforms import Normalize, RandomHorizontalFlip, RandomResizedCrop

if __name__ == "__main__":
    fmtbench.convert(draw_shapes(), WORK / "data", formats=["lmdb"])
    training, validation = fmtbench.split(fmtbench.open(WORK / "data/lmdb"), [0.8, 0.2])
    normalize = Normalize(mean=0.5, std=0.25)
    loader = fmtbench.Loader(
        training,
        batch_size=32,
        transform=[RandomResizedCrop(24, scale=(0.6, 1)), RandomHorizontalFlip()],
        batch_transform=normalize,
    )
    model = small_network(len(training.classes))
    train(model, loader, lambda batch: cross_entropy(model(batch["image"]), batch["label"]), 5)

    held_out = fmtbench.Loader(validation, size=24, shuffle=False, batch_transform=normalize)
    right = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in held_out)
    print(f"accuracy {right / len(validation):.0%}")
