"""What training loops and frameworks do to a loader, and what it must then deliver."""

import pickle
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import flat, picture, save
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import fmtbench
from fmtbench import DataLoader, Loader, Reuse
from fmtbench.transforms import Normalize, RandomHorizontalFlip, ToFloat


def loader_of(count=64, batch_size=8, **options):
    return Loader(range(count), batch_size, workers=0, **options)


def data_loader_of(count=64, batch_size=8, shuffle=True, **options):
    return DataLoader(range(count), batch_size, shuffle and "sampler" not in options, **options)


both = pytest.mark.parametrize("make", [loader_of, data_loader_of])


def taken(loader, batches=None):
    each = islice(loader, batches)
    return flat((batch["index"] if isinstance(batch, dict) else batch).tolist() for batch in each)


@pytest.fixture
def join_group(monkeypatch):
    def join(rank, world_size):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: world_size)

    return join


def test_ranks_share_the_epoch_of_a_loader_built_before_their_group(join_group):
    loaders, shares = [loader_of(), loader_of()], []
    taken(loaders[0], 1)
    assert len(loaders[1]) == 8
    for rank, loader in enumerate(loaders):
        join_group(rank, 2)
        assert len(loader) == 4
        shares += taken(loader)
    assert sorted(shares) == [*range(64)]
    assert len(taken(data_loader_of())) == 64


def test_state_loaded_before_the_group_resumes_exactly(join_group, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    saved = loader_of(rank=1, world_size=2, reuse=Reuse(2))
    taken(saved, 3)
    resumed = loader_of(reuse=Reuse(2))
    resumed.load_state_dict(saved.state_dict())
    join_group(1, 2)
    assert taken(resumed) == taken(loader_of(reuse=Reuse(2)))[24:]


@both
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_passes_that_are_left_early_take_new_samples(make, batches, ranks):
    loader = make(**ranks)
    assert len({tuple(taken(loader, batches)) for _ in range(10)}) == 10


@both
@pytest.mark.parametrize("looks", [1, 2, 3])
def test_looks_on_one_rank_leave_the_ranks_in_step(make, looks):
    ranks = [make(rank=rank, world_size=2) for rank in (0, 1)]
    for _ in range(2):
        for _ in range(looks):
            taken(ranks[0], 1)
        assert sorted(taken(ranks[0]) + taken(ranks[1])) == [*range(64)]


@pytest.mark.parametrize("done", [1, 2, 3, 5])
@pytest.mark.parametrize("options", [{}, {"reuse": Reuse(2)}])
def test_a_pass_after_looks_resumes_exactly(done, options):
    def looked_at():
        loader = loader_of(128, rank=0, world_size=2, **options)
        taken(loader, 1), taken(loader, 1)
        return loader

    saved, resumed = looked_at(), loader_of(128, rank=0, world_size=2, **options)
    before = taken(saved, done)
    resumed.load_state_dict(saved.state_dict())
    taken(resumed, 1)
    assert sorted(before + taken(resumed)) == sorted(taken(looked_at()))


@pytest.mark.parametrize("order", [{"shuffle": False}, {"sampler": range(63, -1, -1)}])
def test_looks_do_not_disturb_a_fixed_order(order):
    loader = loader_of(rank=1, world_size=2, **order)
    first = taken(loader)
    taken(loader, 1), taken(loader, 1)
    assert taken(loader) == first


@both
def test_the_trainers_epoch_decides(make):
    def epoch(number, loader):
        batches = iter(loader)
        loader.sampler.set_epoch(number)
        return taken(batches)

    kept = make()
    orders = [epoch(number, kept) for number in range(3)]
    assert len({*map(tuple, orders)}) == 3
    assert [epoch(number, make()) for number in range(3)] == orders
    assert taken(kept) not in orders
    kept.sampler.set_epoch(1)
    taken(kept, 2)
    resumed = make()
    resumed.load_state_dict(kept.state_dict())
    assert epoch(1, resumed) == orders[1][16:]
    resumed.load_state_dict(kept.state_dict())
    assert epoch(2, resumed) == orders[2]


class Rotating(data.Sampler):
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return 64

    def __iter__(self):
        return iter(np.roll(range(64), self._epoch).tolist())


@both
@pytest.mark.parametrize("kind", [Rotating, lambda: data.DistributedSampler(range(64), 2, 1)])
@pytest.mark.parametrize("epochs", [(7, 7, None, 3, 0), (0, 0, 1)])
def test_the_users_set_epoch_holds(make, kind, epochs):
    sampler, twin = kind(), kind()
    sampler.set_epoch(epochs[0]), twin.set_epoch(epochs[0])
    loader = make(sampler=sampler)
    for epoch in (None, *epochs[1:]):
        if epoch is not None:
            sampler.set_epoch(epoch), twin.set_epoch(epoch)
        assert taken(loader) == list(twin)


class SeedsItself:
    """As Albumentations does."""

    rng = None

    def __call__(self, sample, rng):
        if self.rng is None:
            self.rng = np.random.default_rng(data.get_worker_info().seed)
        return {"draw": self.rng.random(), "of": data.get_worker_info().num_workers}


def test_a_transform_can_seed_itself_from_the_worker():
    loader = Loader(range(32), 4, transform=SeedsItself(), workers=2, executor="process")
    batches = [batch for _ in range(3) for batch in loader]
    assert len(set(flat(batch["draw"].tolist() for batch in batches))) == 96
    assert batches[0]["of"].tolist() == [2] * 4
    assert data.get_worker_info() is None


def by_sampler(make):
    return lambda count, size, rank, world_size: make(
        count, size, sampler=data.DistributedSampler(range(count), world_size, rank)
    )


@pytest.mark.parametrize(
    "make", [loader_of, data_loader_of, by_sampler(loader_of), by_sampler(data_loader_of)]
)
@settings(max_examples=25)
@given(worlds=st.lists(st.integers(1, 4), min_size=2, max_size=4), count=st.integers(60, 73))
def test_the_rest_of_an_epoch_on_another_number_of_ranks(make, worlds, count):
    state, seen = None, []
    for stage, world_size in enumerate(worlds, 1):
        ranks = [make(count, 2, rank=rank, world_size=world_size) for rank in range(world_size)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        shares = [taken(loader, None if stage == len(worlds) else 2) for loader in ranks]
        assert len({*map(len, shares)}) == 1
        state, seen = ranks[-1].state_dict(), seen + flat(shares)
    assert set(seen) == set(range(count))
    # Only what keeps the last ranks in step comes twice.
    assert len(seen) - count < worlds[-1]
    assert len(taken(ranks[0])) == -(-count // worlds[-1])


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_block_shuffle_resumes_on_more_ranks(many, reader):
    def ranks(count):
        dataset, options = (
            fmtbench.open(many / "pickle", reader),
            {"shuffle": "block", "workers": 0},
        )
        return [Loader(dataset, 20, rank=r, world_size=count, **options) for r in range(count)]

    before, after = ranks(2), ranks(4)
    seen = flat(taken(loader, 7) for loader in before)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert sorted(seen + flat(map(taken, after))) == [*range(1000)]


@both
def test_other_ranks_are_refused_under_reuse(make):
    state = make(rank=0, world_size=2, reuse=Reuse(2)).state_dict()
    with pytest.raises(fmtbench.UsageError, match=r"another world_size.*With reuse"):
        make(rank=0, world_size=4, reuse=Reuse(2)).load_state_dict(state)


def test_a_used_loader_can_be_sent_to_a_spawned_rank(many):
    loader = Loader(fmtbench.open(many / "hdf5"), size=4)
    taken(loader)
    assert taken(pickle.loads(pickle.dumps(loader))) == taken(loader)


def more_values(sample, rng):
    extra = {"clean": sample["image"].clone(), "valid_mask": sample["image"].clone()}
    return sample | extra | {"weights": torch.ones(2, 2, 2)}


@pytest.mark.parametrize("where", ["transform", "batch_transform"])
def test_every_image_is_flipped_padded_and_normalised(many, where):
    steps = {"transform": [more_values, RandomHorizontalFlip()], "batch_transform": []}
    steps[where].append(Normalize(0.5, 0.25))
    batch = next(iter(Loader(fmtbench.open(many / "hdf5"), collate=fmtbench.Pad((9, 10)), **steps)))
    assert batch["image"].shape == (128, 3, 9, 10) and batch["image"].dtype == torch.float32
    assert torch.equal(batch["clean"], batch["image"])
    assert torch.equal(batch["clean_size"], batch["image_size"])
    assert batch["valid_mask"].dtype == torch.uint8
    assert torch.equal(batch["weights"], torch.ones(128, 2, 2, 2))


def test_fields_are_scaled_by_their_kind(tmp_path):
    left, volume = picture(0), np.ones((3, 24, 32), np.uint8)
    samples = [{"image": left, "left": left, "volume": volume}] * 2
    fmtbench.convert(samples, tmp_path, formats="hdf5")
    dataset = fmtbench.open(tmp_path / "hdf5")
    assert [field.kind for field in dataset.fields.values()] == ["image", "image", "array"]
    batch = next(iter(Loader(dataset, batch_transform=ToFloat())))
    assert [batch[name].is_floating_point() for name in dataset.fields] == [True, True, False]


def test_a_datasets_own_index_is_kept():
    loader = Loader([{"index": 100 + n} for n in range(4)], shuffle=False, workers=0)
    assert taken(loader) == [100, 101, 102, 103]


@pytest.mark.parametrize(
    "choose",
    [
        lambda samples: [sample for sample in samples if sample["label"] != 1],
        lambda samples: sorted(samples, key=lambda sample: sample["label"]),
        lambda samples: samples[::-2],
    ],
)
def test_index_follows_what_collate_keeps(many, choose):
    dataset = fmtbench.open(many / "hdf5")
    batch = next(iter(Loader(dataset, collate=lambda s: data.default_collate(choose(s)))))
    expected = torch.stack([dataset[index]["image"] for index in batch["index"]])
    assert torch.equal(batch["image"].cpu(), expected)


def test_index_is_left_out_where_it_cannot_be_known(many):
    def collate(samples):
        return {"label": torch.tensor([sample["label"] for sample in samples[:50]])}

    batch = next(iter(Loader(fmtbench.open(many / "hdf5"), collate=collate, workers=0)))
    assert "index" not in batch


@dataclass(frozen=True, slots=True)
class Batch:
    values: list
    name: str = "batch"


def test_a_dataclass_goes_to_the_device():
    def collate(samples):
        return Batch([torch.zeros(len(samples))])

    for loader in (
        loader_of(collate=collate, device="meta"),
        data_loader_of(collate_fn=collate, device="meta"),
    ):
        batch = next(iter(loader))
        assert (type(batch), batch.values[0].device.type, batch.name) == (Batch, "meta", "batch")


@pytest.mark.parametrize("stratify", [False, True])
def test_a_folder_and_its_conversion_split_alike_by_key(many, stratify):
    def keys(path, seed=0):
        parts = fmtbench.split(fmtbench.open(path), [0.8, 0.2], seed, stratify=stratify, by="key")
        return [set(part.keys) for part in parts]

    assert keys(many / "photos") == keys(many / "lmdb") != keys(many / "lmdb", seed=1)
    assert [*map(len, keys(many / "lmdb"))] == pytest.approx([800, 200], abs=0 if stratify else 30)


def test_stratified_parts_of_an_image_folder(tmp_path):
    for name, count in {"a": 40, "b": 10, "c": 5}.items():
        for number in range(count):
            save(tmp_path / name / f"{number}.png", picture(number, 4, 4))
    whole = fmtbench.ImageFolder(tmp_path, np.asarray)
    assert len(whole.targets) == 55
    for seed in range(5):
        parts = fmtbench.split(whole, [0.8, 0.2], seed, stratify=True, by="key")
        assert [Counter(part.targets) for part in parts] == [
            {0: 32, 1: 8, 2: 4},
            {0: 8, 1: 2, 2: 1},
        ]
    assert (parts[1][-1][0].shape, parts[1][-1][1]) == ((4, 4, 3), 2)
