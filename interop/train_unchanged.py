"""Scripts that know nothing of fmtbench. Each rank saves the batches that its model was given.

Usage: train_unchanged.py FRAMEWORK PHOTOS OUT
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

STEPS = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()]
seen = []


def with_ddp(root):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    folder = datasets.ImageFolder(root, T.Compose(STEPS))
    sampler = data.DistributedSampler(folder)
    loader = data.DataLoader(folder, 4, sampler=sampler, num_workers=1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen.extend(loader)
    torch.distributed.destroy_process_group()


def with_lightning(root):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
            self.folder = datasets.ImageFolder(root, T.Compose(STEPS))

        def training_step(self, batch):
            seen.append(batch)
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            seen.append(batch)

        def train_dataloader(self):
            return data.DataLoader(
                self.folder, 4, shuffle=True, num_workers=1, persistent_workers=True
            )

        def val_dataloader(self):
            return data.DataLoader(self.folder, 8)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.seed_everything(0, workers=True)
    options = {"max_epochs": 2, "limit_train_batches": 3, "logger": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(Classifier())


def with_trainer(root):
    import transformers

    from datasets import ClassLabel, Dataset, Image

    paths, steps = sorted(Path(root).glob("*/*")), T.Compose(STEPS)
    table = {"image": [*map(str, paths)], "label": [path.parent.name for path in paths]}
    photos = Dataset.from_dict(table).cast_column("image", Image())
    photos = photos.cast_column("label", ClassLabel(names=sorted({*table["label"]})))

    def transform(rows):
        images = [steps(image.convert("RGB")) for image in rows["image"]]
        return {"pixel_values": images, "labels": rows["label"]}

    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, num_hidden_layers=1, num_labels=3, **sizes
    )
    model = transformers.ViTForImageClassification(config)
    model.register_forward_pre_hook(
        lambda _, __, given: seen.append([given["pixel_values"], given["labels"]]), with_kwargs=True
    )
    arguments = transformers.TrainingArguments(
        "trained",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        remove_unused_columns=False,
        eval_strategy="epoch",
        report_to=[],
        use_cpu=True,
    )
    photos.set_transform(transform)
    transformers.Trainer(model, arguments, train_dataset=photos, eval_dataset=photos).train()


if __name__ == "__main__":
    framework, root, out = sys.argv[1:]
    globals()[f"with_{framework}"](root)
    torch.save(seen, f"{out}-{os.environ.get('LOCAL_RANK', 0)}")
