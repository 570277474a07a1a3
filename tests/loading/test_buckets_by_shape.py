"""`BucketSampler`."""

import numpy as np
import pytest
import torch
from helpers import flat, indices_of, make_coco, picture, psnr, save
from PIL import Image, ImageOps
from torch.utils import data
from torchvision.transforms import PILToTensor

import fmtbench
from fmtbench.transforms import RandomHorizontalFlip

SIZES = [(16, 16), (12, 20), (20, 12)]
# Of the images, which take turns, and the bucket that each goes to.
SHAPES, BUCKETS, COUNT = [(24, 26), (24, 44), (40, 24), (18, 28)], [0, 1, 2, 1], 22


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for number in range(COUNT):
        save(root / f"{'ab'[number > 9]}/{number:02d}.png", picture(number, *SHAPES[number % 4]))
    return root


def assert_bucketed(images, indices):
    for image, index in zip(images, indices, strict=True):
        size = SIZES[BUCKETS[index % 4]]
        expected = ImageOps.fit(picture(index, *SHAPES[index % 4]), size[::-1], Image.BILINEAR)
        assert psnr(image, PILToTensor()(expected)) > 25


@pytest.mark.parametrize(
    "settings",
    [{}, {"workers": 1}, {"transform": RandomHorizontalFlip(0), "cache": fmtbench.Cache()}],
)
def test_a_loaders_batch_has_its_buckets_size(folder, tmp_path, settings):
    fmtbench.convert(folder, tmp_path, formats="hdf5", encoding="raw", workers=1)
    for dataset in map(fmtbench.open, (folder, tmp_path / "hdf5")):
        sampler = fmtbench.BucketSampler(dataset, 4, SIZES)
        loader = fmtbench.Loader(dataset, batch_sampler=sampler, **{"workers": 0} | settings)
        epochs = [[*loader] for _ in range(2)]
        for batch in epochs[0]:
            assert_bucketed(batch["image"], batch["index"].tolist())
        assert len(loader) == len(sampler) == len(epochs[0]) == 7
        assert sorted(flat(indices_of(epochs[0]))) == [*range(COUNT)]
        assert indices_of(epochs[0]) != indices_of(epochs[1])


def test_boxes_follow_and_other_sizes_are_refused(tmp_path):
    dataset = fmtbench.open(make_coco(tmp_path, [[[0, 0, 3, 9], [8, 4, 16, 12]]]))
    sampler = fmtbench.BucketSampler(dataset, 2, [(48, 48), (12, 12), (30, 10)])
    [batch] = fmtbench.Loader(dataset, batch_sampler=sampler, workers=0)
    assert (batch["image"].shape[2:], batch["boxes"][0].tolist()) == ((48, 48), [[8, 8, 24, 24]])
    for settings in ({"size": 8}, {"preload": True}, {"pairs": fmtbench.Pairs()}):
        with pytest.raises(fmtbench.UsageError, match="BucketSampler"):
            fmtbench.Loader(dataset, batch_sampler=sampler, **settings)


class Own(data.Dataset):
    sizes = np.array([SHAPES[number % 4] for number in range(COUNT)])

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = ImageOps.fit(picture(index, *SHAPES[index % 4]), index.size[::-1], Image.BILINEAR)
        return PILToTensor()(image), index


@pytest.mark.parametrize("make", [data.DataLoader, fmtbench.DataLoader])
def test_as_a_data_loaders_batch_sampler(folder, make):
    datasets = [Own(), fmtbench.open(folder), fmtbench.ImageFolder(folder, PILToTensor())]
    datasets += [fmtbench.ImageFolder(folder, PILToTensor(), loader=Image.open)]
    for workers, dataset in zip((1, 0, 1, 0), datasets, strict=True):
        sampler = fmtbench.BucketSampler(dataset, 4, SIZES, seed=1)
        batches = make(dataset, batch_sampler=sampler, num_workers=workers)
        for batch, indices in zip(batches, [*sampler], strict=True):
            assert_bucketed(batch["image"] if isinstance(batch, dict) else batch[0], indices)


def test_ranks_share_the_batches(folder):
    dataset = fmtbench.open(folder)

    def sampler(**options):
        return fmtbench.BucketSampler(dataset, 4, SIZES, **options)

    def loader(rank):
        return fmtbench.Loader(dataset, batch_sampler=sampler(), rank=rank, world_size=2, workers=0)

    own = [sampler(rank=rank, world_size=2) for rank in range(2)]
    for shares in ([indices_of(loader(rank)) for rank in range(2)], [*map(list, own)]):
        assert [*map(len, shares)] == [4, 4] == [*map(len, own)]
        assert sorted(flat(shares[0] + shares[1][:-1])) == [*range(COUNT)]
    before = [*own[0]]
    own[0].set_epoch(1)
    assert [*own[0]] != before
    whole = sampler(drop_last=True, shuffle=False)
    assert [*whole] == [[0, 4, 8, 12], [1, 3, 5, 7], [9, 11, 13, 15], [2, 6, 10, 14]]
    assert len(whole) == 4


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 2}])
def test_both_loaders_resume(folder, options):
    dataset = fmtbench.open(folder)
    for make in (
        lambda **named: fmtbench.Loader(dataset, workers=0, **named),
        lambda **named: fmtbench.DataLoader(dataset, **named),
    ):
        first, second = (
            make(batch_sampler=fmtbench.BucketSampler(dataset, 4, SIZES, **options))
            for _ in range(2)
        )
        batches = iter(first)
        next(batches), next(batches)
        state = first.state_dict()
        rest = [batch["image"] for batch in batches]
        torch.manual_seed(99)
        second.load_state_dict(state)
        torch.testing.assert_close([batch["image"] for batch in second], rest)
        assert rest
