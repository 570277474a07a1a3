"""A Lightning run on two processes, which writes down the samples that each rank was given."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import fmtbench

SAMPLES = range(48)
LOADERS = {
    "Loader": lambda: fmtbench.Loader(SAMPLES, 4, workers=0, device="cpu"),
    "DataLoader": lambda: fmtbench.DataLoader(SAMPLES, 4, shuffle=True, num_workers=1),
    "block": lambda: fmtbench.DataLoader(SAMPLES, 4, shuffle="block"),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), defaultdict(list)

    def training_step(self, batch):
        values = batch["image"] if isinstance(batch, dict) else batch
        self.seen[self.current_epoch] += values.tolist()
        return (self.weight * values).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def fit(make, out, devices, checkpoint=None, callbacks=(), **options):
    lightning.seed_everything(0, workers=True, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=3,
        logger=False,
        callbacks=[*callbacks],
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    model = Model()
    if "reload_dataloaders_every_n_epochs" in options:
        model.train_dataloader = make
        trainer.fit(model)
    else:
        trainer.fit(model, make(), ckpt_path=checkpoint and out / f"{checkpoint}.ckpt")
    return model.seen, trainer.global_rank


def main(name, out, devices):
    run, found = lambda **options: fit(LOADERS[name], out, devices, **options), {}
    savers = [
        ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=4),
        ModelCheckpoint(out, "{epoch}", save_top_k=-1),
    ]
    found["whole"], rank = run(callbacks=savers)
    found["within"], _ = run(checkpoint=f"step={16 // devices}")
    found["at the end"], _ = run(checkpoint="epoch=0")
    found["reloaded"], _ = run(reload_dataloaders_every_n_epochs=1)
    saver = ModelCheckpoint(out, "limited-{epoch}", save_top_k=-1)
    found["limited"], _ = run(limit_train_batches=2, callbacks=[saver])
    found["limited, resumed"], _ = run(limit_train_batches=2, checkpoint="limited-epoch=0")
    (out / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
