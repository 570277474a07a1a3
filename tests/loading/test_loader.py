import copyreg
import gc
import math
import os
import signal
import subprocess
import sys
import time
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import flat, forking, indices_of, is_gone, picture, resources, save, wait_until

import fmtbench
from fmtbench import Loader, Reuse
from fmtbench.core import buffers
from fmtbench.loading.workers.pool import Workers

ORDERS = {
    "sequential": {"shuffle": False},
    "global": {"shuffle": "global"},
    "block": {"shuffle": "block", "reuse": Reuse(1, 400)},
    "reuse": {"shuffle": "global", "reuse": Reuse(3, 200)},
    "block reuse": {"shuffle": "block", "reuse": Reuse(4, 400, "encoded")},
}
every_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
every_pool = pytest.mark.parametrize(
    "pool",
    [{"workers": 0}, *({"workers": 2, "executor": e} for e in ("thread", "process"))],
    ids=str,
)


@pytest.fixture
def dataset(many):
    return fmtbench.open(many / "hdf5")


def noisy(sample, rng):
    return sample | {"noise": rng.random()}


@every_order
def test_an_epoch_has_each_sample_the_right_number_of_times(dataset, order):
    loader = Loader(dataset, batch_size=32, **order)
    length, batches = len(loader), indices_of(loader)
    times = order["reuse"].times if "reuse" in order else 1
    assert len(batches) == length == -(-1000 * times // 32)
    assert Counter(flat(batches)) == dict.fromkeys(range(1000), times)
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert (loader.stats.fresh, loader.stats.delivered) == (1000, 1000 * times)


@every_order
def test_workers_change_nothing(dataset, order):
    def epoch(**pool):
        return list(Loader(dataset, batch_size=32, transform=noisy, **order, **pool))

    expected = epoch(workers=0)
    for pool in ({"workers": 3, "executor": "thread"}, {"workers": 4, "executor": "process"}):
        torch.testing.assert_close(epoch(**pool), expected, rtol=0, atol=0)


@every_order
@every_pool
def test_batches_stay_valid_while_held(dataset, order, pool):
    everything = torch.stack([sample["image"] for sample in dataset])
    for batch in list(Loader(dataset, batch_size=32, device="cpu", **order, **pool)):
        assert torch.equal(batch["image"], everything[batch["index"]])


def test_a_batch_may_be_changed_in_place(dataset):
    everything = torch.stack([sample["image"] for sample in dataset])
    for batch in Loader(dataset, batch_size=32, reuse=Reuse(3, 200), device="cpu"):
        assert torch.equal(batch["image"], everything[batch["index"]])
        batch["image"].zero_()
        batch["index"].zero_()


def test_reuse_reads_each_sample_once_and_augments_each_use(dataset, monkeypatch):
    read, reads = dataset.read, []
    monkeypatch.setattr(dataset, "read", lambda indices: reads.extend(indices) or read(indices))
    batches = list(Loader(dataset, reuse=Reuse(4), transform=noisy, workers=0))
    assert sorted(reads) == list(range(1000))
    assert len({value for batch in batches for value in batch["noise"].tolist()}) == 4000


def test_epochs_advance_and_seeds_do_not_share_orders(dataset):
    loader = Loader(dataset)
    first, second = indices_of(loader), indices_of(loader)
    assert first != second
    assert indices_of(Loader(dataset, seed=1)) not in (first, second)
    loader.set_epoch(0)
    next(iter(loader))
    assert indices_of(loader) == first


def test_block_shuffle_reads_runs_and_mixes_them(dataset, monkeypatch):
    read, requests = dataset.read, []
    monkeypatch.setattr(dataset, "read", lambda indices: requests.append(indices) or read(indices))
    delivered = flat(indices_of(Loader(dataset, batch_size=32, shuffle="block", workers=0)))
    rows_of = dataset.traits.rows_of
    assert np.mean(np.diff(rows_of(np.concatenate(requests))) == 1) > 0.9
    assert np.mean(np.abs(np.diff(rows_of(delivered))) == 1) < 0.03


@pytest.mark.parametrize("name", ["hdf5", "webdataset"])
@pytest.mark.parametrize("reader", ["direct", "library"])
def test_data_stored_by_class_gives_mixed_batches(many, tmp_path, name, reader):
    fmtbench.convert(many / "photos", tmp_path, formats=name, size=8, shards=10, keep_order=True)
    dataset = fmtbench.open(tmp_path / name, reader)
    assert (np.diff(dataset.labels) >= 0).all()
    loader = Loader(dataset, batch_size=50, shuffle="block", workers=0)
    # In the stored order it would be 1.1. Streams mix less at the end, when few are left.
    assert np.mean([len(batch["label"].unique()) for batch in loader]) > 2.7


def test_drop_last_and_truncate(dataset):
    loader = Loader(dataset, batch_size=300, drop_last=True)
    assert [*map(len, indices_of(loader))] == [300] * len(loader) == [300] * 3
    loader.truncate(700)
    assert [*map(len, indices_of(loader))] == [300] * 2


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("transform", [None, noisy])
@every_pool
def test_memory_format(dataset, layout, transform, pool):
    images = next(iter(Loader(dataset, memory_format=layout, transform=transform, **pool)))["image"]
    assert images.shape == (128, 3, 8, 8)
    assert images.is_contiguous(memory_format=layout)


def test_too_small_a_capacity_names_the_least(dataset):
    with pytest.raises(fmtbench.UsageError, match="The least is 500 samples"):
        Loader(dataset, batch_size=100, reuse=Reuse(4, 499))
    assert len(flat(indices_of(Loader(dataset, batch_size=100, reuse=Reuse(4, 500))))) == 4000


def test_images_of_several_sizes_fail_when_the_loader_is_built(tmp_path):
    for number in range(3):
        save(tmp_path / "in" / f"{number}.png", picture(number, 10 + number))
    fmtbench.convert(tmp_path / "in", tmp_path, formats="lmdb")
    for path in (tmp_path / "in", tmp_path / "lmdb"):
        with pytest.raises(fmtbench.UsageError, match="size="):
            Loader(fmtbench.open(path))
        alone = Loader(fmtbench.open(path), batch_size=1, reuse=Reuse(2))
        assert {batch["image"].shape for batch in alone} == {(1, 3, 10 + n, 32) for n in range(3)}
        assert next(iter(Loader(fmtbench.open(path), size=(4, 6))))["image"].shape == (3, 3, 4, 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"shuffle": "blok"}, "Did you mean 'block'"),
        ({"executor": "gpu"}, "executor"),
        ({"workers": -1}, "workers"),
        ({"device": "abacus"}, "device"),
        ({"reuse": 4}, "Reuse"),
        ({"rank": 1}, "world_size"),
        ({"rank": 2, "world_size": 2}, "below"),
        ({"size": "big"}, "size"),
        ({"sampler": [1000]}, "no sample 1000"),
        ({"sampler": [1], "shuffle": "block"}, "Give one"),
        ({"batch_sampler": [[1]], "reuse": Reuse(2)}, "undo"),
        ({"batch_size": 2000, "reuse": Reuse(4)}, "at most 1,000"),
    ],
)
def test_wrong_arguments(dataset, settings, message):
    with pytest.raises(fmtbench.UsageError, match=message):
        Loader(dataset, **settings)


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@every_pool
@pytest.mark.parametrize("reuse", [None, Reuse(2)])
def test_an_error_in_a_worker_reaches_the_caller(dataset, pool, reuse):
    def failing(sample, rng):
        raise ZeroDivisionError("from the transform")

    before = resources()
    with pytest.raises(ZeroDivisionError, match="from the transform"):
        list(Loader(dataset, transform=failing, reuse=reuse, **pool))
    assert resources() == before


def test_an_error_that_cannot_be_pickled_still_arrives(dataset, monkeypatch):
    # Importing Dask teaches pickle every exception.
    monkeypatch.delitem(copyreg.dispatch_table, PickyError, raising=False)

    def failing(sample, rng):
        raise PickyError("salt", "pepper")

    with pytest.raises(fmtbench.WorkerError, match="PickyError: salt and pepper"):
        list(Loader(dataset, transform=failing, executor="process"))


def test_a_killed_worker_is_an_error(dataset):
    before = resources()
    loader = Loader(dataset, transform=lambda *_: os.kill(os.getpid(), 9), executor="process")
    with pytest.raises(fmtbench.WorkerError, match="signal 9"):
        list(loader)
    assert resources() == before


@every_pool
@every_order
def test_leaving_a_loop_leaves_nothing_unless_workers_are_kept(dataset, pool, order):
    before = resources()
    loader = Loader(dataset, batch_size=8, persistent_workers=False, **pool, **order)
    gc.disable()
    try:
        for _ in loader:
            break
        assert resources() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("age", [0, 60])
def test_only_a_workers_own_openmp_file_is_removed(dataset, age):
    def register(samples):
        mark = Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")
        mark.touch()
        os.utime(mark, (time.time() - age,) * 2)
        return mark

    (mark,) = set(Loader(dataset, collate=register, workers=1, executor="process"))
    try:
        assert mark.exists() == (age > 0)
    finally:
        mark.unlink(missing_ok=True)


def test_close_ends_a_pass_whose_workers_are_stuck(dataset):
    before = resources()

    def stuck(sample, rng):
        time.sleep(0 if stuck.calls == 0 else 600)
        stuck.calls += 1
        return sample

    stuck.calls = 0
    with Loader(dataset, batch_size=1, transform=stuck, executor="process") as loader:
        batches = iter(loader)
        next(batches)
    assert resources() == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_parent(many, ending):
    code = (
        "import fmtbench, sys, time\n"
        "slow = lambda sample, rng: time.sleep(600)\n"
        "loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), transform=slow, workers=3)\n"
        "batches = iter(loader); print(flush=True); next(batches)"
    )
    arguments = [sys.executable, "-c", forking(code), many / "lmdb"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.send_signal(ending)
        parent.communicate(timeout=30)
    assert len(workers) == 3
    wait_until(lambda: all(map(is_gone, workers)))


def test_the_epoch_advances_for_a_caller_who_counts_the_batches(dataset):
    def counted(loader):
        return [batch["index"].tolist() for _, batch in zip(range(8), loader, strict=False)]

    loader, reference = Loader(dataset), Loader(dataset)
    epochs = [indices_of(reference) for _ in range(2)]
    assert [counted(loader), counted(loader)] == epochs
    loader.set_epoch(1)
    assert counted(loader) == epochs[1]


def test_a_workers_traceback_does_not_keep_the_tasks_memory():
    pytest.importorskip("distributed")  # It makes tracebacks travel, with frames of the receiver.
    workers = Workers(math, 1, "fork")
    try:
        array = buffers.Pool(shared=True).lend(1 << 16)
        lease = weakref.ref(array.base)
        error = workers.submit("sqrt", array).exception()
        del array
    finally:
        workers.close()
    assert isinstance(error, TypeError) and error.__traceback__
    assert lease() is None
