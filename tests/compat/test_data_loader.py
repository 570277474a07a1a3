"""`fmtbench.DataLoader` against torch's own, and `ImageFolder` where torchvision is absent."""

import itertools
import json
import pickle
import random
import time
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from helpers import flat, pillow_pixels, resources
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import fmtbench
from fmtbench import DataLoader, ImageFolder

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Point = namedtuple("Point", "x name")


def draws():
    return torch.rand(()).item() + random.random() + np.random.rand()


def worker():
    info = data.get_worker_info()
    return [-1] * 4 if info is None else [info.id, info.num_workers, info.seed, info.dataset.mark]


STRUCTURES = {
    "number": lambda i: i,
    "tuple": lambda i: (torch.full((3, 8, 8), i), i % 3),
    "dict": lambda i: {"index": -i, "inner": {"x": [np.float32(i), i / 2]}, "name": f"n{i}"},
    "named tuple": lambda i: Point(np.arange(6).reshape(2, 3).T * i, str(i)),
    "string": lambda i: "é" * i,
    "large": lambda i: (np.full((130, 130), i, np.uint8), torch.ones(99, dtype=torch.bfloat16)),
    "random": lambda i: (i, draws(), worker()),
}


class Items(data.Dataset):
    mark = 0

    def __init__(self, count, structure="number"):
        self.count, self.structure = count, structure

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return STRUCTURES[self.structure](index)


class BatchedItems(Items):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Eager:
    """Draws when its iterator is made, and not when that is first used."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


def mark_dataset(number):
    data.get_worker_info().dataset.mark = 10 + number
    np.random.seed(np.random.randint(1000))


def listed(items):
    return {"items": items, "draw": draws()}


ORDERS = {
    "stored": lambda n, g: {},
    "shuffled": lambda n, g: {"shuffle": True},
    "list": lambda n, g: {"sampler": [n - 1, 0, 0]},
    "weighted": lambda n, g: {"sampler": data.WeightedRandomSampler([1] * n, 9, generator=g)},
    "subset": lambda n, g: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n, g: {"sampler": data.DistributedSampler(range(n), 3, 1, seed=4)},
    "eager": lambda n, g: {"sampler": Eager(n)},
    "batches": lambda n, g: {"batch_sampler": data.BatchSampler(Eager(n), 3, False)},
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor | np.ndarray):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, dict):
        assert_same([*ours.items()], [*theirs.items()])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@settings(max_examples=40)
@given(
    kind=st.sampled_from([Items, BatchedItems]),
    count=st.integers(1, 14),
    structure=st.sampled_from([*STRUCTURES, "random", "random"]),
    order=st.sampled_from([*ORDERS, "shuffled"]),
    batch_size=st.sampled_from([None, 1, 2, 5]),
    drop_last=st.booleans(),
    collate_fn=st.sampled_from([None, None, listed]),
    own_generator=st.booleans(),
    workers=st.just({})
    | st.fixed_dictionaries(
        {
            "num_workers": st.integers(1, 3),
            "persistent_workers": st.booleans(),
            "prefetch_factor": st.sampled_from([None, 1, 3]),
            "worker_init_fn": st.sampled_from([None, mark_dataset]),
        }
    ),
    stop=st.sampled_from([None, None, 1, 2]),
)
def test_it_yields_what_torchs_does(
    kind, count, structure, order, batch_size, drop_last, collate_fn, own_generator, workers, stop
):
    def passes(loader_class):
        torch.manual_seed(1), random.seed(2), np.random.seed(3)
        generator = torch.Generator().manual_seed(4) if own_generator else None
        options = ORDERS[order](count, generator) | workers
        if order != "batches":
            options |= {"batch_size": batch_size, "drop_last": drop_last and bool(batch_size)}
        dataset = kind(count, structure)
        loader = loader_class(dataset, collate_fn=collate_fn, generator=generator, **options)
        found = [len(loader), len(iter(loader))] if not workers else [len(loader)]
        for epoch in range(3):
            if order == "distributed" and epoch != 1:
                loader.sampler.set_epoch(5 - epoch)
            found.append([*itertools.islice(loader, stop)])
        return [*found, draws()]

    assert_same(passes(DataLoader), passes(data.DataLoader))


@pytest.mark.parametrize("workers", [0, 2])
def test_loaders_side_by_side_draw_as_torchs_do(workers):
    def run(loader_class):
        torch.manual_seed(0)
        pair = [loader_class(range(20), 4, True, num_workers=workers) for _ in range(2)]
        return list(zip(*pair, strict=True))

    assert_same(run(DataLoader), run(data.DataLoader))


def test_keys_of_any_kind_and_a_sampler_without_end():
    loader = DataLoader({"a": 1, "b": 2}, 3, sampler=itertools.cycle("ab"), num_workers=1)
    assert [batch.tolist() for batch in itertools.islice(loader, 2)] == [[1, 2, 1], [2, 1, 2]]


class Faulty(Items):
    def __getitem__(self, index):
        time.sleep(30 * (index == 9))
        return 6 // (index - 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_goes_on_after_an_error(workers):
    batches = iter(DataLoader(Faulty(6), 2, num_workers=workers))
    assert next(batches).tolist() == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[3, 2]]


def test_a_timeout_leaves_no_worker():
    before = resources()
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(DataLoader(Faulty(10), sampler=[9], num_workers=1, timeout=0.2))
    assert resources() == before


def test_kept_workers_end_with_their_loader():
    before = resources()
    loader = DataLoader(Items(8, "large"), 2, num_workers=2, persistent_workers=True)
    list(loader)
    assert len(resources()["children"] - before["children"]) == 2
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 4
    del loader
    assert resources() == before


def test_spawned_workers():
    def run(loader_class):
        torch.manual_seed(0)
        options = {"multiprocessing_context": "spawn", "worker_init_fn": mark_dataset}
        return list(loader_class(Items(4, "random"), 2, num_workers=1, **options))

    assert_same(run(DataLoader), run(data.DataLoader))


class Stream(data.IterableDataset):
    mark = 0

    def __len__(self):
        return 11

    def __iter__(self):
        info = data.get_worker_info()
        assert info is None or info.dataset is self
        numbers = range(info.id, 11, info.num_workers) if info else range(11)
        return map(STRUCTURES["random"], numbers)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 4, "num_workers": 2, "worker_init_fn": mark_dataset},
        {"batch_size": 4, "num_workers": 2, "drop_last": True, "persistent_workers": True},
    ],
)
def test_an_iterable_dataset(options):
    def run(loader_class, **more):
        torch.manual_seed(1), random.seed(2), np.random.seed(3)
        loader = loader_class(Stream(), **options, **more)
        return [len(loader), [*loader], [*loader]]

    theirs = run(data.DataLoader)
    assert_same(run(DataLoader), theirs)
    if options["batch_size"]:
        moved = run(DataLoader, device="meta")[2]
        assert [(x.device.type, x.shape) for x, *_ in moved] == [
            ("meta", x.shape) for x, *_ in theirs[2]
        ]


class Waiting(Items):
    """Its first item waits until it is told to go on."""

    def __init__(self):
        self.count, self.told = 4, torch.multiprocessing.Event()

    def __getitem__(self, index):
        assert index or self.told.wait(30)
        return index


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no in_order")
def test_batches_out_of_order_and_their_state():
    loader = DataLoader(dataset := Waiting(), None, num_workers=2, in_order=False)
    batches = iter(loader)
    assert next(batches) == 1
    dataset.told.set()
    assert sorted(batches) == [0, 2, 3]
    with pytest.warns(UserWarning, match="starts its epoch again, since it has in_order=False"):
        loader.load_state_dict(loader.state_dict())


def test_a_subclass_may_use_any_name_for_itself():
    class Mine(DataLoader[int]):
        def __init__(self, dataset):
            self.rank = "first"
            super().__init__(dataset, 2)
            self.device, self.cache, self._source = "mine", {}, None

    loader = Mine(range(3))
    assert (values_of(loader), loader.rank) == ([[0, 1], [2]], "first")
    assert issubclass(fmtbench.WorkerError, RuntimeError)


class Repeated:
    def __init__(self, batches):
        self.sampler = batches

    def __iter__(self):
        while True:
            yield from self.sampler


CHANGES = {
    "endless": lambda loader: vars(loader).update(batch_sampler=Repeated(loader.batch_sampler)),
    "batch size": lambda loader: setattr(loader.batch_sampler, "batch_size", 3),
    "inner sampler": lambda loader: setattr(loader.batch_sampler, "sampler", [4, 1, 1]),
    "seed": lambda loader: setattr(loader.sampler, "seed", 9),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("order", ["distributed", "shuffled"])
def test_later_changes_to_the_samplers_take_effect(order, change):
    def run(loader_class):
        torch.manual_seed(0)
        loader = loader_class(range(12), 2, **ORDERS[order](12, None))
        first = [*loader]
        change(loader)
        return [first, [*itertools.islice(loader, 9)]]

    assert_same(run(DataLoader), run(data.DataLoader))


def test_kept_workers_serve_one_iterator():
    loader = DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    first = iter(loader)
    next(first)
    assert iter(loader) is first and values_of(loader) == [[0, 1], [2, 3], [4, 5]]


def test_what_it_cannot_honour_is_refused_by_name():
    with pytest.raises(fmtbench.UsageError, match="Stream is an IterableDataset"):
        DataLoader(Stream(), reuse=fmtbench.Reuse())
    with pytest.raises(fmtbench.UsageError, match="reuse needs batches"):
        DataLoader(range(4), None, reuse=fmtbench.Reuse())
    with pytest.raises(fmtbench.UsageError, match="Did you mean 'block'"):
        DataLoader(range(4), shuffle="blocks")
    with pytest.raises(ValueError, match="mutually exclusive with shuffle"):
        DataLoader(range(4), shuffle=True, sampler=[0])


def values_of(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("order", [*ORDERS, "told", "ranks", "block"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_pass_is_the_rest(order, workers):
    def make():
        more = {"told": {"shuffle": True}, "ranks": {"shuffle": True, "rank": 1, "world_size": 2}}
        more["block"] = {"shuffle": "block"}
        options = more.get(order) or ORDERS[order](11, torch.Generator().manual_seed(1))
        size = 1 if order == "batches" else 2
        loader = DataLoader(range(11), size, num_workers=workers, **options)
        if order in ("told", "distributed"):
            loader.sampler.set_epoch(3)
        return loader

    loader, batches, states = make(), [], []
    list(loader)
    for batch in loader:
        batches.append(batch.tolist())
        states.append(json.loads(json.dumps(loader.state_dict())))
    for done, state in enumerate(states[:-1], 1):
        torch.manual_seed(done)
        resumed = make()
        resumed.load_state_dict(state)
        assert values_of(resumed) == batches[done:]
    assert len(values_of(resumed)) == len(batches)
    with pytest.raises(fmtbench.UsageError, match=r"another samples|kind of order"):
        DataLoader(range(12), loader.batch_size or 1).load_state_dict(states[0])


def as_tensor(image):
    assert type(image) is Image.Image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@pytest.mark.parametrize("encoding", [None, "raw", "original"])
def test_image_folder(photos, converted, encoding):
    root = converted(encoding) / "lmdb" if encoding else photos
    dataset = ImageFolder(root, as_tensor, lambda target: target + 10)
    assert dataset.class_to_idx == {"ant": 0, "bee": 1, "cat": 2}
    keys = [*dataset.source.keys]
    assert [dataset.classes[target] for target in dataset.targets] == [key[:3] for key in keys]
    assert dataset.samples[5] == (str(root / keys[5]), dataset.targets[5])
    images, targets = map(torch.cat, zip(*DataLoader(dataset, 16, num_workers=2), strict=True))
    assert torch.equal(images, torch.stack([pillow_pixels(photos / key) for key in keys]))
    assert targets.tolist() == [target + 10 for target in dataset.targets]
    assert_same(dataset[-1], (images[-1], dataset.targets[-1] + 10))
    assert "as_tensor: unchanged" in str(dataset)


class WithIndex(ImageFolder):
    def __getitem__(self, index):
        return index, super().__getitem__(index)[1]


def test_a_subclass_makes_its_own_items(photos):
    assert flat(index.tolist() for index, _ in DataLoader(WithIndex(photos), 8)) == [*range(61)]


def fingerprint(image):
    return int(np.asarray(image, np.int64).sum()), random.random()


def uses(loader):
    return [(int(s), float(d)) for (sums, draws), _ in loader for s, d in zip(sums, draws)]  # noqa: B905


@pytest.mark.parametrize("cache", ["decoded", "encoded"])
def test_reuse_transforms_each_use(converted, cache):
    dataset = ImageFolder(converted("jpeg") / "hdf5", fingerprint)
    once = Counter(total for total, _ in uses(DataLoader(dataset, 8)))
    reuse = fmtbench.Reuse(3, 40, cache)
    loader = DataLoader(dataset, 8, "block", num_workers=2, reuse=reuse, cache=fmtbench.Cache())
    first, second = uses(loader), uses(loader)
    assert Counter(total for total, _ in first) == once + once + once
    assert len({draw for _, draw in first + second}) == 6 * 61
    assert [total for total, _ in first] != [total for total, _ in second]
    assert len(loader) == 23


def test_block_shuffle_under_a_distributed_sampler(many, monkeypatch):
    dataset, reads, seen = ImageFolder(many / "hdf5", as_tensor), [], []
    read = dataset.source.read
    monkeypatch.setattr(dataset.source, "read", lambda i: reads.append(i) or read(i))
    monkeypatch.setattr(dataset.source, "in_memory", lambda: False)
    for rank, epoch in ((0, 0), (1, 0), (1, 1), (1, 0)):
        sampler = data.DistributedSampler(dataset, 2, rank)
        sampler.set_epoch(epoch)
        reads.clear()
        list(DataLoader(dataset, 50, "block", sampler))
        seen.append(np.concatenate(reads).tolist())
        assert np.mean(np.diff(dataset.source.traits.rows_of(seen[-1])) == 1) > 0.9
    assert sorted(seen[0] + seen[1]) == [*range(1000)]
    assert seen[2] != seen[1] == seen[3]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_long_pass_of_light_batches_goes_on_after_an_error_and_resumes(batch_size):
    class Inverses(data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return 600 // (index - 100)

    loader = DataLoader(Inverses(), batch_size)
    batches = iter(loader)
    assert [*map(int, itertools.islice(batches, 100))] == [600 // n for n in range(-100, 0)]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert int(next(batches)) == 600
    resumed = DataLoader(Inverses(), batch_size)
    resumed.load_state_dict(loader.state_dict())
    assert [*map(int, resumed)] == [*map(int, batches)] == [600 // n for n in range(2, 100)]


def test_the_profiler_sees_each_batch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        batches = [*fmtbench.DataLoader(torch.arange(6), 2)]
    marks = [event for event in profile.events() if event.name.startswith("enumerate(DataLoader)")]
    assert len(marks) == len(batches) + 1 == 4
