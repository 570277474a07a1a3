"""Nothing repeats a random draw: not a cache, reuse, a default seed, or a resumed epoch."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

import fmtbench
from fmtbench import Cache, DataLoader, ImageFolder, Loader, Reuse
from fmtbench.transforms import RandomResizedCrop


def marked(image):
    """The image's own sum, and a draw."""
    return torch.tensor([np.asarray(image).sum(), torch.rand(()).item()], dtype=torch.float64)


class Subclass(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 0


def torchvisions(photos):
    return pytest.importorskip("torchvision").datasets.ImageFolder(photos, marked)


WRAPPED = {
    "plain": lambda photos: ImageFolder(photos, marked),
    "random_split": lambda photos: data.random_split(ImageFolder(photos, marked), [48, 13])[0],
    "concat": lambda photos: (
        data.Subset(ImageFolder(photos, marked), range(20))
        + data.Subset(Subclass(photos, marked), range(-30, 0))
    ),
    "subclass": lambda photos: Subclass(photos, marked),
    "torchvision": torchvisions,
}
HOLDERS = {"reuse": {"reuse": Reuse(4)}, "cache": {"cache": Cache()}}


def delivered(make, dataset, workers, passes=1, **options):
    if make is Loader:
        loader = Loader(dataset, 6, workers=workers, **options)
        return torch.cat([batch["image"] for _ in range(passes) for batch in loader])
    loader = DataLoader(dataset, 6, True, num_workers=workers, **options)
    return torch.cat([images for _ in range(passes) for images, _ in loader])


@pytest.mark.parametrize("make", [Loader, DataLoader])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("wrapper", "workers"), [*((n, 0) for n in WRAPPED), ("concat", 2)])
def test_each_use_of_a_held_image_draws_anew(photos, monkeypatch, make, holder, wrapper, workers):
    dataset = WRAPPED[wrapper](photos)
    sums = sorted(dataset[index][0][0].item() for index in range(len(dataset)))
    reads, read = [], fmtbench.storage.disk.Disk.read
    monkeypatch.setattr("fmtbench.storage.disk.Disk.read", lambda *a: reads.append(a) or read(*a))
    found = delivered(make, dataset, workers, 4 if holder == "cache" else 1, **HOLDERS[holder])
    assert sorted(found[:, 0].tolist()) == sorted(4 * sums)
    assert len(found[:, 1].unique()) == 4 * len(dataset)
    # Weighing samples for the ring may read each once more.
    assert len(reads) <= len(dataset) * (1 if holder == "cache" else 2)


def test_fmtbenchs_concat_of_folders_draws_anew_too(photos):
    both = fmtbench.concat([ImageFolder(photos, marked)] * 2)
    assert len(delivered(Loader, both, 0, reuse=Reuse(2))[:, 1].unique()) == 4 * 61


class Noisy(data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((2,), index + float(self.draw())), 0


DRAWS = {
    "torch": lambda: torch.rand(()),
    "numpy": lambda: np.random.rand(),
    "seldom": lambda: random.random() < 0.02,
    "its own generator": np.random.default_rng(0).random,
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("holder", [*HOLDERS, "preload"])
def test_items_that_cannot_be_redrawn_are_refused(draw, holder):
    dataset, state = data.Subset(Noisy(DRAWS[draw]), range(30)), torch.get_rng_state()
    for make in [Loader] if holder == "preload" else [Loader, DataLoader]:
        with pytest.raises(fmtbench.UsageError, match=f"Noisy differs each time.*{holder}"):
            make(dataset, 6, **HOLDERS.get(holder, {"preload": True}))
    assert torch.equal(state, torch.get_rng_state())


def test_a_draw_that_changes_nothing_is_no_obstacle():
    dataset = Noisy(lambda: random.random() < 0)
    assert len(delivered(DataLoader, dataset, 0, reuse=Reuse(2))) == 80


def epoch_under(seed, dataset, /, **options):
    loader = Loader(dataset, 100, transform=RandomResizedCrop(8), workers=0, **options)
    torch.manual_seed(seed)
    batch = next(iter(loader))
    order = batch["index"].tolist()
    return order, batch["image"][batch["index"].argsort()].tolist()


def test_the_order_and_the_crops_follow_torchs_seed(photos):
    dataset = fmtbench.open(photos)
    one, same, other = (epoch_under(seed, dataset) for seed in (1, 1, 2))
    assert one == same and one[0] != other[0] and one[1] != other[1]
    assert epoch_under(1, dataset, seed=7) == epoch_under(2, dataset, seed=7)


def test_ranks_with_no_group_agree_whatever_their_seeds(photos):
    dataset = fmtbench.open(photos)
    ranks = {"world_size": 2, "uneven": "exact"}
    shares = [epoch_under(rank + 1, dataset, rank=rank, **ranks) for rank in (0, 1)]
    assert sorted(shares[0][0] + shares[1][0]) == [*range(61)]
    assert epoch_under(5, dataset, rank=0, **ranks)[1] != shares[0][1]


def test_a_restarted_program_resumes_under_the_saved_seed():
    torch.manual_seed(1)
    loader = Loader(range(40), 10, workers=0)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [batch["index"].tolist() for batch in batches]
    torch.manual_seed(2)
    (again := Loader(range(40), 10, workers=0)).load_state_dict(state)
    assert [batch["index"].tolist() for batch in again] == rest


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"rank": 0, "world_size": 1}], ids=["torch's", "planned"])
def test_a_resumed_data_loader_replays_no_draw(workers, options):
    def start():
        torch.manual_seed(0)
        dataset = Noisy(lambda: torch.rand((), dtype=torch.float64) / 2)
        return DataLoader(dataset, 4, True, num_workers=workers, **options)

    batches = iter(loader := start())
    first = torch.cat([next(batches)[0][:, 0] for _ in range(5)]).double()
    state = loader.state_dict()
    (again := start()).load_state_dict(state)
    second, following = (torch.cat([each[:, 0] for each, _ in again]).double() for _ in range(2))
    epoch = torch.cat([first, second])
    assert sorted(epoch.long().tolist()) == [*range(40)]
    assert torch.isclose(first.frac(), second.frac(), atol=1e-4).sum() < 2
    assert following.long().tolist() != epoch.long().tolist()
