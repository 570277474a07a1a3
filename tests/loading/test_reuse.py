"""Reuse in full, pairs, and the caches across epochs."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import psutil
import pytest
import torch
from helpers import flat, indices_of, make_photos, picture, resources, save

import fmtbench
from fmtbench import Cache, Loader, Pairs, Reuse
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.formats import FORMATS, READERS
from fmtbench.loading.reuse.ring import Ring


@pytest.fixture
def dataset(many):
    return fmtbench.open(many / "hdf5")


class Counting:
    def __init__(self, count, size=lambda index: 100):
        self.count, self.size, self.reads = count, size, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.full((self.size(index),), float(index)), index


def test_reuse_around_any_dataset_is_safe_from_changes_in_place():
    def spoiling(sample, rng):
        sample["image"] += 1
        return sample

    source = Counting(300)
    batches = list(Loader(source, batch_size=10, reuse=Reuse(3, 60), transform=spoiling, workers=0))
    assert sorted(source.reads) == list(range(300))
    assert len(batches) == 90
    assert all(torch.equal(batch["image"][:, 0], batch["label"] + 1.0) for batch in batches)


@pytest.mark.parametrize("workers", [0, 8])
def test_no_more_samples_are_held_than_the_capacity(workers):
    source, uses, finished, peak = Counting(5000), Counter(), 0, 0
    for batch in Loader(
        source, batch_size=16, reuse=Reuse(4, 500), workers=workers, executor="thread"
    ):
        peak = max(peak, len(source.reads) - finished)
        uses.update(batch["index"].tolist())
        finished += sum(uses[index] == 4 for index in batch["index"].tolist())
    assert 350 < peak <= 500


@pytest.mark.parametrize("shuffle", ["global", "block"])
@pytest.mark.parametrize("kind", ["decoded", "encoded", "varied"])
def test_memory_stays_within_a_capacity_in_bytes(tmp_path, shuffle, kind):
    rng = np.random.default_rng(0)
    sides = rng.integers(30, 90, 1200) if kind == "varied" else [64] * 1200
    images = [rng.integers(0, 64, (side, 64, 3), dtype=np.uint8) for side in sides]
    fmtbench.convert(images, tmp_path, formats="hdf5", encoding="png")
    reuse = Reuse(2, "4MB", "encoded" if kind == "encoded" else "decoded")
    settings = {"batch_size": 1 if kind == "varied" else 4, "shuffle": shuffle, "workers": 0}
    loader = Loader(fmtbench.open(tmp_path / "hdf5"), reuse=reuse, **settings)
    tracemalloc.start()
    try:
        for _ in loader:
            pass
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2.5e6 < peak < 4.4e6


def test_the_ring_fills_freed_slots_before_untouched_ones():
    ring = Ring()
    ring.begin(500, 100, {"value": ((), "int64")}, shared=False)
    for start in range(0, 500, 10):
        positions = np.arange(start, start + 10)
        rows = ring.reserve(positions, np.full(10, 2))
        assert (rows.write({"value": positions * 3}), rows.slots.max()) == ({}, 9)
        for _ in range(2):
            assert (ring.rows(positions[::-1]).read({}, True)["value"] == positions[::-1] * 3).all()
            ring.release(positions)


def test_the_ring_holds_values_of_an_unexpected_shape():
    ring, positions = Ring(), np.arange(4)
    ring.begin(4, 4, {"value": ((2,), "float64")}, shared=True)
    for part, length in ((positions[:2], 2), (positions[2:], 3)):
        ring.add(part, ring.reserve(part, np.ones(2)).write({"value": np.ones((2, length))}))
    assert [value.sum() for value in ring.rows(positions).read({}, True)["value"]] == [2, 2, 3, 3]


def test_quick_storage_does_not_fill_the_ring_before_the_first_batch(monkeypatch):
    add, source = Ring.add, Counting(20_000, lambda index: 1)
    # As on a machine whose memory is slower to touch than its disk is to read.
    monkeypatch.setattr(Ring, "add", lambda *given: (time.sleep(0.002), add(*given)))
    reuse = Reuse(2, 10_000)
    with Loader(source, batch_size=32, reuse=reuse, workers=2, executor="thread") as loader:
        next(iter(loader))
        assert len(source.reads) < 2_000


def test_passes_share_a_ring_in_turn_but_never_at_once(dataset):
    def loader():
        return Loader(dataset, batch_size=20, shuffle="block", reuse=Reuse(2, 200), device="cpu")

    def assert_right(batch):
        assert torch.equal(batch["image"], stored[batch["index"]])

    stored = next(iter(Loader(dataset, batch_size=1000, shuffle=False, device="cpu")))["image"]
    kept, fresh = loader(), loader()
    first = list(kept)
    fresh.set_epoch(1)
    torch.testing.assert_close(list(kept), list(fresh), rtol=0, atol=0)
    earlier = iter(kept)
    assert_right(next(earlier))
    kept.set_epoch(7)
    for batch in [*kept, *earlier, *first]:
        assert_right(batch)


@pytest.mark.parametrize("max_age", [16, 25, 60])
def test_max_age(dataset, max_age):
    used = defaultdict(list)
    for number, batch in enumerate(
        indices_of(Loader(dataset, batch_size=20, reuse=Reuse(4, max_age=max_age)))
    ):
        for index in batch:
            used[index].append(number)
    assert [len(set(numbers)) for numbers in used.values()] == [4] * 1000
    assert max_age / 2 < max(numbers[-1] - numbers[0] for numbers in used.values()) <= max_age


def test_too_short_an_age_names_the_least(dataset):
    with pytest.raises(fmtbench.UsageError, match="The least is 16"):
        Loader(dataset, batch_size=20, reuse=Reuse(4, max_age=3))


@pytest.mark.parametrize("shuffle", [False, "global", "block"])
def test_keep_length_goes_on_through_the_data(dataset, shuffle):
    loader = Loader(dataset, batch_size=20, shuffle=shuffle, reuse=Reuse(3, keep_length=True))
    for _ in range(2):
        epochs = [flat(indices_of(loader)) for _ in range(3)]
        assert [*map(len, epochs)] == [1000] * 3
        assert set(flat(epochs)) == set(range(1000))
        assert (len(loader), loader.stats.fresh) == (50, 334)


def test_stats_say_what_was_waited_for(dataset, monkeypatch):
    def slowly(value, *_):
        time.sleep(0.02)
        return value

    few = fmtbench.subset(dataset, range(5))
    computing = Loader(few, batch_size=1, transform=slowly, workers=0)
    list(computing)
    assert computing.stats.decode_wait >= 0.1
    monkeypatch.setattr(dataset, "read", lambda indices, read=dataset.read: slowly(read(indices)))
    reading = Loader(few, batch_size=1, workers=0)
    list(reading)
    assert reading.stats.storage_wait >= 0.1
    assert reading.stats.copy_wait == 0 or reading.device.type != "cpu"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shuffle": "block"},
        {"reuse": Reuse(4, 300)},
        {"preload": True},
        {"collate": fmtbench.Pad()},
    ],
    ids=str,
)
@pytest.mark.parametrize("positive", [0, 0.3, 1])
def test_pairs(dataset, settings, positive):
    everything = torch.stack([sample["image"] for sample in dataset])
    loader = Loader(dataset, batch_size=32, pairs=Pairs(positive), device="cpu", **settings)
    batches = list(loader)
    pairs = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    assert torch.equal(pairs["image"], everything[pairs["index"]])
    assert torch.equal(pairs["image2"], everything[pairs["index2"]])
    assert np.array_equal(
        pairs["match"], dataset.labels[pairs["index"]] == dataset.labels[pairs["index2"]]
    )
    assert pairs["match"].float().mean() == pytest.approx(positive, abs=0.01)
    assert (pairs["index"] != pairs["index2"]).all()
    if "reuse" in settings:
        distinct = {*zip(pairs["index"].tolist(), pairs["index2"].tolist(), strict=True)}
        assert (loader.stats.fresh, len(pairs["match"])) == (1000, 4000)
        assert len(distinct) > 3800


def test_pairs_that_cannot_be_had(tmp_path):
    with pytest.warns(UserWarning, match="share of positive pairs"):
        list(Loader(Counting(50), pairs=Pairs(), workers=0))
    save(tmp_path / "a.png", picture(0))
    with pytest.raises(fmtbench.UsageError, match="no labels"):
        Loader(fmtbench.open(tmp_path), pairs=Pairs())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["ram", "disk", "preload"])
def test_a_cache_leaves_every_batch_unchanged(converted, tmp_path, name, reader, kind):
    dataset = fmtbench.open(converted("jpeg" if name < "p" else "raw") / name, reader)
    settings = {"batch_size": 6, "shuffle": "block", "reuse": Reuse(2, 30), "workers": 2}
    caching = {"ram": {"cache": Cache(40)}, "disk": {"cache": Cache(40, tmp_path)}}
    plain = Loader(dataset, **settings)
    cached = Loader(dataset, **settings, **caching.get(kind, {"preload": True}))
    for _ in range(2):
        torch.testing.assert_close(list(cached), list(plain), rtol=0, atol=0, check_stride=True)
    assert cached.stats.fresh == (0 if kind == "preload" else 21)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_with_room_for_65_percent_later_epochs_read_35(dataset, executor):
    loader, fresh = Loader(dataset, cache=Cache(f"{650 * 200}B"), executor=executor), []
    for _ in range(4):
        list(loader)
        fresh.append((loader.stats.fresh, loader.stats.cached))
    assert fresh == [(1000, 0), *[(350, 650)] * 3]


def test_a_cache_around_any_dataset_and_under_spawn(dataset, start_method, tmp_path):
    source = Counting(100)
    loader = Loader(source, cache=Cache(65), shuffle=False, workers=0)
    torch.testing.assert_close(list(loader), list(loader))
    assert len(source.reads) == 135
    with pytest.raises(fmtbench.UsageError, match="cannot tell"):
        Loader(source, cache=Cache(folder=tmp_path))
    start_method("spawn")
    loader = Loader(dataset, cache=Cache(), workers=1, executor="process")
    assert (len(list(loader)), len(list(loader)), loader.stats.cached) == (8, 8, 1000)


@pytest.mark.mount
def test_a_disk_cache_spares_slow_storage_in_a_later_run(many, tmp_path):
    def requests():
        with EmulatedDisk(many, Profile(0, None, None, "block")) as disk:
            loader = Loader(fmtbench.open(disk.path / "zarr"), cache=Cache(folder=tmp_path))
            before = disk.counters().requests
            list(loader)
            return disk.counters().requests - before

    assert requests() > 0 == requests()


FILLER = """
import sys, fmtbench, os
path, folder, rank = sys.argv[1:]
dataset = fmtbench.open(path)
write, calls = os.pwrite, []
def dying(descriptor, data, offset):
    calls.append(1)
    if rank == "0" and len(calls) == 9:
        write(descriptor, data[:500], offset); os.kill(os.getpid(), 9)
    return write(descriptor, data, offset)
os.pwrite = dying
cache = fmtbench.Cache(900, folder)
loader = fmtbench.Loader(dataset, batch_size=8, workers=0, seed=int(rank), cache=cache)
print(flush=True); sys.stdin.read(); list(loader)
"""


def test_a_disk_cache_is_safe_for_several_ranks_a_kill_and_damage(many, dataset, tmp_path):
    arguments = [sys.executable, "-c", FILLER, many / "hdf5", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    killed, *ranks = (subprocess.Popen([*arguments, str(rank)], **pipes) for rank in range(4))
    killed.communicate(timeout=120)
    # The others start together, once all are ready.
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
        rank.stdout.close()
    assert [rank.wait(120) for rank in (killed, *ranks)] == [-signal.SIGKILL, 0, 0, 0]

    def cached():
        loader = Loader(dataset, cache=Cache(900, tmp_path))
        torch.testing.assert_close(list(loader), list(Loader(dataset)), rtol=0, atol=0)
        return loader.stats.cached

    assert cached() == 900
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[-300] ^= 1
    file.write_bytes(data[:-1])
    assert cached() == 898


def test_a_disk_cache_notices_a_changed_folder(tmp_path):
    root = make_photos(tmp_path / "in", 3)
    for seed in (1, 2):
        save(root / "ant/0000.bmp", picture(seed))
        batch = next(
            iter(
                Loader(
                    fmtbench.open(root), shuffle=False, cache=Cache(folder=tmp_path), device="cpu"
                )
            )
        )
        assert np.array_equal(batch["image"][0].permute(1, 2, 0), picture(seed))


def test_preload_reads_once_and_frees_the_order(many, monkeypatch):
    dataset = fmtbench.open(many / "webdataset", "library")
    loader = Loader(dataset, preload=True, size=4)
    monkeypatch.setattr(dataset, "read", None)
    expected = Loader(fmtbench.open(many / "webdataset"), size=4)
    torch.testing.assert_close(list(loader), list(expected), rtol=0, atol=0)
    with pytest.raises(fmtbench.UsageError, match="needs no cache"):
        Loader(dataset, preload=True, cache=Cache())


def test_run_measures_each_cache(cli, converted, tmp_path):
    flags = "--format hdf5 --reader direct --reuse 1 --shuffle global --storage ssd --repeats 1"
    caches = ("--cache", "none,ram,ram:50%,disk,preload")
    result = cli("run", converted("raw"), *flags.split(), *caches, "--out", tmp_path)
    assert result.status == 0, result.out
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    last = [case for case in cases if case["status"] == "ok"][-5:]
    read = {case["cache"]: case["trials"][0]["storage_bytes"] for case in last}
    assert read["preload"] == read["ram"] == 0 < read["ram:50%"] < read["none"]
    assert "a later epoch with the cache disk" in result.out


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_memory_and_files_stay_flat_over_100_epochs(converted, executor):
    dataset, process = fmtbench.open(converted("jpeg") / "lmdb"), psutil.Process()
    loader = Loader(dataset, batch_size=16, reuse=Reuse(2), size=128, workers=1, executor=executor)

    def after(epochs):
        for _ in range(epochs):
            list(loader)
        gc.collect()
        return process.num_fds(), resources(), len(gc.get_objects()), process.memory_info().rss

    early, late = after(10), after(90)
    assert late[:2] == early[:2]
    assert late[2] - early[2] < 90
    # One epoch's ring and batches are 9 MB.
    assert late[3] - early[3] < 45e6


def test_a_workers_memory_does_not_climb_with_the_paths_it_touches(tmp_path):
    np.save(tmp_path / f"{'long' * 50}.npy", np.zeros(1))
    (tmp_path / "list.txt").write_text(f"{'long' * 50}.npy\n" * 40_000)

    def private(samples):
        return psutil.Process().memory_full_info().uss

    loader = Loader(
        fmtbench.open(tmp_path / "list.txt", "library"), batch_size=1000, collate=private, workers=1
    )
    sizes = list(loader)
    # As a list of strings, these paths would be 10 MB of pages copied on first touch.
    assert sizes[-1] - sizes[1] < 2e6


def test_a_cache_keeps_a_view_and_not_the_tensor_behind_it():
    source = torch.utils.data.TensorDataset(torch.zeros(100, 2500))
    source.classes = 10
    loader = Loader(source, cache=Cache("1.1MB"), workers=0)
    assert (len(list(loader)), len(list(loader)), loader.stats.cached) == (1, 1, 100)


@pytest.mark.parametrize(
    "combine",
    [
        lambda dataset: fmtbench.split(dataset, [0.8, 0.2])[1],
        lambda dataset: fmtbench.subset(dataset, range(100)),
        lambda dataset: fmtbench.concat([dataset, fmtbench.subset(dataset, [0])]),
    ],
)
@pytest.mark.parametrize("read_ahead", [True, False])
def test_parts_and_joins_read_ahead_as_their_members_do(dataset, monkeypatch, combine, read_ahead):
    hints = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: hints.append(given[2]))
    next(iter(Loader(combine(dataset), workers=0, read_ahead=read_ahead)))
    assert (max(hints) >= 256 << 10) == read_ahead
