"""The names, arguments and flags that the released docs show still exist and work."""

import inspect
import json
from operator import attrgetter

import pytest
import torch
from stored import FIXTURES, SECOND
from typer.main import get_command

import fmtbench
from fmtbench import transforms as T
from fmtbench.cli import app

RELEASED = json.loads((FIXTURES / f"names-{SECOND}.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_takes_its_arguments(name):
    public, then = attrgetter(name.removeprefix("fmtbench."))(fmtbench), RELEASED["names"][name]
    assert callable(public)
    if then["positional"] or then["keyword"]:
        now = inspect.signature(public)
        assert [*now.parameters][: len(then["positional"])] == then["positional"]
        now.bind(*then["positional"], **dict.fromkeys(then["keyword"]))
        now.bind(**dict.fromkeys(then["required"]))


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_a_command_takes_its_flags(name):
    options = get_command(app).commands[name].params
    assert {*RELEASED["flags"][name]} <= {f for o in options for f in o.opts + o.secondary_opts}


def test_the_members_of_a_conversion_and_a_dataset(photos, tmp_path):
    result = fmtbench.convert(photos, tmp_path, formats=["hdf5"], size=16, workers=1)
    members = "datasets sizes count classes seconds shares skipped skipped_list left_out recoloured"
    assert [name for name in [*members.split(), "notes"] if not hasattr(result, name)] == []
    with fmtbench.open(result.datasets["hdf5"]) as dataset:
        members = "classes labels keys fingerprint format path reader notes close"
        assert [name for name in members.split() if not hasattr(dataset, name)] == []
        facts = attrgetter("kind", "dtype", "encoding", "shape")(dataset.fields["image"])
        assert facts == ("image", "uint8", "raw", (16, 16, 3))


def test_a_program_that_uses_them(converted, photos):
    dataset = fmtbench.open(converted("raw") / "hdf5")
    train, val = fmtbench.split(dataset, [0.8, 0.2], seed=1, stratify=True)
    mixed = fmtbench.concat([train, fmtbench.subset(val, [0, 1])], weights=[3, 1])
    steps = [T.Resize((20, 20)), T.CenterCrop(18), T.RandomResizedCrop(8), T.ColorJitter(0.1)]
    steps += [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.Apply(torch.clone, "image")]
    common = {"transform": T.Compose(*steps), "device": "cpu", "workers": 0}
    for source, options in [
        (mixed, {"batch_size": 4, "batch_transform": T.Normalize(0.5, 0.25)}),
        (dataset, {"batch_size": 4, "sampler": fmtbench.ClassBalancedSampler(dataset)}),
        (dataset, {"batch_size": 4, "sampler": fmtbench.WeightedSampler([1] * 61, 8)}),
        (dataset, {"batch_sampler": fmtbench.PKSampler(dataset, p=2, k=2)}),
        (dataset, {"batch_size": 4, "reuse": fmtbench.Reuse(2), "collate": fmtbench.Pad()}),
        (dataset, {"batch_size": 4, "cache": fmtbench.Cache("1MB"), "pairs": fmtbench.Pairs()}),
    ]:
        with fmtbench.Loader(source, **common, **options) as loader:
            loader.set_epoch(1)
            loader.load_state_dict(loader.state_dict())
            assert (4, 3, 8, 8) in {batch["image"].shape for batch in loader}
            assert loader.stats.delivered > 0
    folder = fmtbench.ImageFolder(photos, transform=lambda image: torch.tensor(image.size))
    sizes, labels = next(iter(fmtbench.DataLoader(folder, 2)))
    assert (sizes.tolist(), labels.tolist()) == ([[32, 24]] * 2, [0, 0])
