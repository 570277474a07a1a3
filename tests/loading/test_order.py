"""Samplers, ranks, resuming, subsets and mixes."""

import itertools
import json
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import flat, indices_of, make_photos, picture, pillow_pixels, save
from torch.utils import data

import fmtbench
from fmtbench import Loader, Reuse
from fmtbench.formats import FORMATS, READERS
from fmtbench.transforms import RandomResizedCrop


@pytest.fixture
def dataset(many):
    return fmtbench.open(many / "lmdb")


def noisy(sample, rng):
    return sample | {"ours": rng.random(), "torch's": torch.rand(())}


@pytest.mark.parametrize(
    "make",
    [
        data.RandomSampler,
        lambda d: data.RandomSampler(d, generator=torch.Generator().manual_seed(5)),
        lambda d: data.SubsetRandomSampler(range(1000)),
        lambda d: data.WeightedRandomSampler([1] * 1000, 1000, replacement=False),
    ],
)
def test_torch_samplers_are_seeded_and_divided_between_ranks(dataset, make):
    state = torch.get_rng_state()
    ranks = [Loader(dataset, sampler=make(dataset), rank=rank, world_size=2) for rank in (0, 1)]
    first, second = ([flat(indices_of(loader)) for loader in ranks] for _ in range(2))
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(1000))
    assert first != second
    assert torch.equal(torch.get_rng_state(), state)


def test_a_distributed_sampler_is_not_divided_again(dataset):
    sampler = data.DistributedSampler(dataset, num_replicas=4, rank=1)
    loader = Loader(dataset, sampler=sampler, rank=1, world_size=4)
    loader.set_epoch(3)
    assert flat(indices_of(loader)) == list(sampler)
    assert (sampler.epoch, len(sampler)) == (3, 250)


def test_batch_samplers(dataset):
    batches = [[5, 3], [999], [0, 0, 1]]
    assert indices_of(Loader(dataset, batch_sampler=batches)) == batches
    shares = [
        indices_of(Loader(dataset, batch_sampler=batches, rank=r, world_size=2)) for r in (0, 1)
    ]
    assert shares == [batches[:2], [batches[2], batches[0]]]


def test_samplers_that_cannot_make_epochs(dataset):
    class Endless:
        def __iter__(self):
            return itertools.repeat(0)

    for sampler, message in ((Endless(), "never to end"), (iter([1]), "empty after one epoch")):
        with pytest.raises(fmtbench.UsageError, match=message):
            Loader(dataset, sampler=sampler)


def labels_of(loader):
    return [batch["label"].tolist() for batch in loader]


def test_weighted_and_balanced_sampling(dataset):
    weighted = Loader(dataset, sampler=fmtbench.WeightedSampler([3, 1] + [0] * 998, count=4000))
    assert Counter(flat(indices_of(weighted))) == pytest.approx({0: 3000, 1: 1000}, rel=0.1)
    lopsided = fmtbench.subset(dataset, (dataset.labels == 0) | (np.arange(1000) % 17 == 0))
    loader = Loader(lopsided, sampler=fmtbench.ClassBalancedSampler(lopsided, 3000), reuse=Reuse(2))
    assert Counter(flat(labels_of(loader))) == pytest.approx(dict.fromkeys(range(3), 2000), rel=0.1)


def test_p_classes_by_k_samples(dataset):
    loader = Loader(dataset, batch_sampler=fmtbench.PKSampler(dataset, p=2, k=5))
    assert len(loader) == 100
    for batch in loader:
        assert sorted(Counter(batch["label"].tolist()).values()) == [5, 5]
        assert len(batch["index"].unique()) == 10


def test_a_batch_size_that_changes(dataset):
    def note(batch, info):
        return len(batch["index"]), info.epoch, info.batch

    def size(epoch, batch):
        return 100 * (epoch + 1) + 50 * batch

    loader = Loader(dataset, batch_size=size, batch_transform=note)
    assert list(loader) == [(100, 0, 0), (150, 0, 1), (200, 0, 2), (250, 0, 3), (300, 0, 4)]
    assert len(loader) == 4
    assert list(loader) == [(200, 1, 0), (250, 1, 1), (300, 1, 2), (250, 1, 3)]
    reused = indices_of(Loader(dataset, batch_size=lambda _, n: 10 + n % 30, reuse=Reuse(3, 200)))
    assert Counter(flat(map(set, reused))) == dict.fromkeys(range(1000), 3)


def test_17373_samples_on_8_ranks():
    def shares(**settings):
        settings |= {"batch_size": 16, "world_size": 8, "workers": 0}
        return [indices_of(Loader(range(17_373), rank=rank, **settings)) for rank in range(8)]

    padded = shares()
    assert [len(flat(share)) for share in padded] == [2172] * 8
    assert set(flat(flat(padded))) == set(range(17_373))
    assert [len(share) for share in shares(drop_last=True)] == [135] * 8
    assert sorted(flat(flat(shares(uneven="exact")))) == list(range(17_373))
    assert len(set(flat(flat(shares(uneven="drop"))))) == 8 * 2171


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("reader", READERS)
def test_uneven_shards_give_every_rank_as_many_batches(tmp_path, monkeypatch, name, reader):
    shards = np.split(np.arange(21), [10, 20])
    monkeypatch.setattr("fmtbench.conversion.plan.Plan.shards", shards)
    fmtbench.convert(make_photos(tmp_path / "in", 21), tmp_path, formats=name, size=8)
    dataset = fmtbench.open(tmp_path / name, reader)
    settings = {"batch_size": 4, "shuffle": "block", "workers": 4, "world_size": 2}
    loaders = [Loader(dataset, rank=rank, **settings) for rank in (0, 1)]
    shares = [*map(indices_of, loaders)]
    assert [*map(len, shares)] == [*map(len, loaders)] == [3, 3]
    assert set(flat(flat(shares))) == set(range(21))


def test_more_ranks_than_samples(dataset):
    few = fmtbench.subset(dataset, [4, 5])
    settings = {"world_size": 3, "uneven": "exact", "shuffle": "block"}
    assert sorted(len(list(Loader(few, rank=rank, **settings))) for rank in range(3)) == [0, 1, 1]


DDP = """
import json, sys, torch, fmtbench
from fmtbench.transforms import ToFloat
torch.distributed.init_process_group("gloo")
loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), batch_size=32, shuffle="block", device="cpu",
                         reuse=fmtbench.Reuse(2, 200), batch_transform=ToFloat())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(192, 1))
optimizer, seen, losses = torch.optim.SGD(model.parameters(), 0.005), [], []
for batch in loader:
    pixels = batch["image"].flatten(1)
    losses.append((model(pixels)[:, 0] - 5 * pixels.mean(1)).square().mean())
    optimizer.zero_grad(); losses[-1].backward(); optimizer.step()
    seen += batch["index"].tolist()
fell = bool(losses[-1] < losses[0])
result = {"seen": seen, "weights": model.module.weight.tolist(), "fell": fell}
json.dump(result, open(f"{sys.argv[2]}/{torch.distributed.get_rank()}.json", "w"))
torch.distributed.destroy_process_group()
"""


def test_ddp_training_under_torchrun(many, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(DDP)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # torchrun's store listens on every address, so it gets a network that has loopback alone.
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if subprocess.run([*alone, "true"]).returncode:
        pytest.skip("it needs unshare and ip, to make a network namespace")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "3", "--master-addr", "127.0.0.1"]
    arguments = [*alone, sys.executable, *launch, tmp_path / "train.py", many / "hdf5", tmp_path]
    subprocess.run(arguments, check=True, timeout=150)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert [len(rank["seen"]) for rank in ranks] == [2 * 334] * 3
    assert set(flat(rank["seen"] for rank in ranks)) == set(range(1000))
    assert all(rank["weights"] == ranks[0]["weights"] and rank["fell"] for rank in ranks)


RESUMED = {
    "global": {},
    "block": {"shuffle": "block", "reuse": Reuse(1, 30)},
    "reuse": {"reuse": Reuse(3, 36), "drop_last": True},
    "encoded": {"shuffle": "block", "reuse": Reuse(2, 40, "encoded", keep_length=True)},
    "rank": {"shuffle": "block", "reuse": Reuse(2), "rank": 1, "world_size": 2},
    "sampler": {"sampler": data.RandomSampler(range(61), generator=torch.Generator())},
    "pairs": {"reuse": Reuse(2, 40), "pairs": fmtbench.Pairs()},
}


@pytest.mark.parametrize("settings", RESUMED.values(), ids=RESUMED)
def test_resuming_at_any_batch_gives_the_rest(converted, monkeypatch, settings):
    dataset, reads = fmtbench.open(converted("jpeg") / "zarr"), []
    settings = {"batch_size": 7, "transform": [RandomResizedCrop(6), noisy]} | settings
    loader, batches = Loader(dataset, workers=2, **settings), []
    loader.set_epoch(5)
    states = [loader.state_dict()]
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    following = list(loader)
    read = dataset.read
    monkeypatch.setattr(dataset, "read", lambda indices: reads.extend(indices) or read(indices))
    for done, state in enumerate(states):
        resumed = Loader(dataset, workers=0, **settings)
        resumed.load_state_dict(state)
        resumed.set_epoch(5)
        reads.clear()
        torch.testing.assert_close(list(resumed), batches[done:], rtol=0, atol=0)
        used = [batch[name] for batch in batches[done:] for name in batch if "index" in name]
        assert done == 0 or set(reads) == set(flat(tensor.tolist() for tensor in used))
    torch.testing.assert_close(list(resumed), following, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_library_readers_resume_and_one_ranks_state_serves_all(many, name):
    dataset = fmtbench.open(many / name, "library")
    settings = {"batch_size": 32, "shuffle": "block", "reuse": Reuse(2, 200), "world_size": 2}
    saved = Loader(dataset, rank=0, **settings)
    list(itertools.islice(saved, 11))
    other = Loader(dataset, rank=1, **settings)
    whole = list(other)
    other.load_state_dict(saved.state_dict())
    torch.testing.assert_close(list(other), whole[11:], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"batch_size": 64}, "batch_size"),
        ({"reuse": Reuse(3, 600)}, "reuse"),
        ({"reuse": Reuse(2, 700)}, "capacity"),
        ({"shuffle": "block"}, "shuffle"),
        ({"rank": 0, "world_size": 2}, "world_size"),
        ({"sampler": range(1000)}, "sampler"),
        ({"size": 4}, "size"),
    ],
)
def test_state_from_other_settings_is_refused(dataset, change, message):
    state = Loader(dataset, reuse=Reuse(2, 600)).state_dict()
    with pytest.raises(fmtbench.UsageError, match=f"another.*{message}"):
        Loader(dataset, **({"reuse": Reuse(2, 600)} | change)).load_state_dict(state)


def test_state_fits_the_same_data_in_any_format_and_no_other(many, dataset):
    state = Loader(dataset).state_dict()
    Loader(fmtbench.open(many / "zarr")).load_state_dict(state)
    with pytest.raises(fmtbench.UsageError, match="another dataset"):
        Loader(fmtbench.open(many / "photos")).load_state_dict(state)


def assert_true_to_keys(dataset, loader, root):
    for batch in loader:
        for image, label, index in zip(batch["image"], batch["label"], batch["index"], strict=True):
            assert torch.equal(image.cpu(), pillow_pixels(root / dataset.keys[index]))
            assert dataset.classes[label] == dataset.keys[index].split("/")[0]
            assert dataset.labels[index] == label


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("reader", READERS)
def test_split_and_subset(photos, converted, name, reader):
    dataset = fmtbench.open(converted("raw") / name, reader)
    parts = fmtbench.split(dataset, [0.8, 0.2], seed=3)
    assert [*map(len, fmtbench.split(dataset, [49, 12]))] == [49, 12]
    assert sorted(key for part in parts for key in part.keys) == sorted(dataset.keys)
    assert parts[1].keys == fmtbench.split(fmtbench.open(photos), [0.8, 0.2], seed=3)[1].keys
    assert parts[1].keys != fmtbench.split(dataset, [0.8, 0.2], seed=4)[1].keys
    loader = Loader(parts[0], batch_size=4, shuffle="block", reuse=Reuse(2, 20), workers=0)
    assert_true_to_keys(parts[0], loader, photos)
    some = fmtbench.subset(dataset, [9, 2, 40, 9])
    assert some.keys == [dataset.keys[index] for index in (9, 2, 40, 9)]
    assert_true_to_keys(some, Loader(some, 2, shuffle=False, workers=0), photos)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("cache", ["decoded", "encoded"])
def test_concat_of_formats_encodings_and_classes(tmp_path, reader, cache):
    members = []
    for number, (name, encoding) in enumerate(
        zip(FORMATS, ["raw", "png", "raw", "original", "raw"], strict=False)
    ):
        for each in range(8):
            path = f"{'abcdef'[number + each % 2]}/{number}-{each}.png"
            for root in ("all", f"in{number}"):
                save(tmp_path / root / path, picture(10 * number + each))
        fmtbench.convert(tmp_path / f"in{number}", tmp_path, formats=name, encoding=encoding)
        members.append(fmtbench.open(tmp_path / name, reader))
    whole = fmtbench.concat(members)
    assert (len(whole), whole.classes) == (40, list("abcdef"))
    loader = Loader(whole, batch_size=5, shuffle="block", reuse=Reuse(2, 30, cache))
    assert_true_to_keys(whole, loader, tmp_path / "all")
    assert sorted(flat(indices_of(loader))) == sorted([*range(40)] * 2)


def test_members_of_a_concat_are_read_at_once(many, monkeypatch):
    members, both = [fmtbench.open(many / name) for name in ("hdf5", "zarr")], threading.Barrier(2)
    for member in members:
        monkeypatch.setattr(member, "read", lambda i, read=member.read: (both.wait(20), read(i))[1])
    assert len(fmtbench.concat(members).__getitems__([0, 1000])) == 2


@pytest.mark.parametrize("shuffle", ["global", "block"])
def test_mixing_weights(many, dataset, shuffle):
    small = fmtbench.subset(fmtbench.open(many / "pickle"), range(200))
    loader = Loader(fmtbench.concat([dataset, small], weights=[1, 1]), shuffle=shuffle)
    first, second = (Counter(flat(indices_of(loader))) for _ in range(2))
    assert [first[index] for index in range(1000, 1200)] == [3] * 200
    assert sorted(first[index] for index in range(1000)) == [0] * 400 + [1] * 600
    assert first != second
    with pytest.raises(fmtbench.UsageError, match="through the shuffle"):
        Loader(loader.dataset, shuffle=False)
