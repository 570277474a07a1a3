"""Matching images to their captions. The workers make the tokens, and `Pad` batches them."""

import json

import torch
from shapes import WORK, shapes_drawn, small_network, train
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import fmtbench
from fmtbench.transforms import Normalize

WORDS = ["<pad>", "a", "small", "red", "green", "blue", "shape"]


def write_metadata():
    with open(WORK / "metadata.jsonl", "w") as file:
        for path, colour, (x1, _, x2, _) in shapes_drawn():
            text = f"a {'small ' * (x2 - x1 < 16)}{colour} shape"
            print(json.dumps({"file_name": path, "text": text}), file=file)
    return WORK / "metadata.jsonl"


def tokenise(sample, rng):
    return sample | {"tokens": torch.tensor([*map(WORDS.index, sample["text"].split())])}


def loss_of(batch):
    """An image should match every caption that names its colour."""
    scores = model["images"](batch["image"]) @ model["texts"](batch["tokens"]).T
    colours = [text.split()[-2] for text in batch["text"]]
    matches = [[float(one == other) for other in colours] for one in colours]
    return binary_cross_entropy_with_logits(scores, scores.new_tensor(matches))


if __name__ == "__main__":
    fmtbench.convert(write_metadata(), WORK / "data", formats=["webdataset"], size=24)
    loader = fmtbench.Loader(
        fmtbench.open(WORK / "data/webdataset"),
        batch_size=32,
        transform=tokenise,
        collate=fmtbench.Pad(),
        batch_transform=Normalize(mean=0.5, std=0.25),
    )
    images, texts = small_network(8), nn.EmbeddingBag(len(WORDS), 8, padding_idx=0)
    model = nn.ModuleDict({"images": images, "texts": texts})
    train(model, loader, loss_of, epochs=4)
