"""A Siamese network. Each image is read once an epoch, and meets new partners in the ring."""

import torch
from shapes import WORK, draw_shapes, small_network, train

import fmtbench
from fmtbench.transforms import Normalize

if __name__ == "__main__":
    fmtbench.convert(draw_shapes(), WORK / "data", formats=["pickle"], size=24)
    loader = fmtbench.Loader(
        fmtbench.open(WORK / "data/pickle"),
        batch_size=32,
        shuffle="block",
        reuse=fmtbench.Reuse(times=3, capacity=200),
        pairs=fmtbench.Pairs(positive=0.5),
        batch_transform=Normalize(mean=0.5, std=0.25),
    )
    model = small_network(8)

    def contrastive_loss(batch):
        distance = torch.pairwise_distance(model(batch["image"]), model(batch["image2"]))
        return torch.where(batch["match"] == 1, distance, (1 - distance).relu()).square().mean()

    train(model, loader, contrastive_loss, epochs=4)
