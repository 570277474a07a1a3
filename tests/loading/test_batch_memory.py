"""Batch memory is used again, and never while anything can still see it."""

import gc
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import shared_memory

import fmtbench
from fmtbench import Loader, Reuse
from fmtbench import transforms as T
from fmtbench.core import buffers
from fmtbench.loading.workers.channel import MOST_BORROWED

POOLS = [{"workers": 0}, *({"workers": 2, "executor": e} for e in ("thread", "process"))]
WORK = {
    "gather": {},
    "crop": {"transform": [T.RandomResizedCrop(64), T.RandomHorizontalFlip()]},
    "ring": {"reuse": Reuse(2, 100), "transform": T.RandomHorizontalFlip()},
    "floats": {"batch_transform": T.Normalize(0.5, 0.2, torch.bfloat16)},
    "function": {"transform": T.Apply(torch.neg), "memory_format": torch.contiguous_format},
}
every_pool = pytest.mark.parametrize("pool", POOLS, ids=str)
every_work = pytest.mark.parametrize("work", WORK.values(), ids=WORK)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    out = tmp_path_factory.mktemp("noise")
    images = np.random.default_rng(0).integers(0, 256, (640, 64, 64, 3), np.uint8)
    fmtbench.convert([*images], out, formats="hdf5")
    return fmtbench.open(out / "hdf5")


@every_pool
@every_work
def test_a_few_slots_serve_a_whole_pass(dataset, work, pool):
    slots = set()
    for batch in Loader(dataset, batch_size=8, device="cpu", **work, **pool):
        slots.add(buffers.slot_at(batch["image"].data_ptr()))
    assert None not in slots and len(slots) <= 20


@every_pool
@every_work
def test_any_view_keeps_its_batch_valid_even_after_close(dataset, work, pool):
    ways = [
        lambda images: images,
        lambda images: images[3, :, 5:],
        lambda images: images.view(torch.uint8 if images.itemsize == 1 else torch.int16).numpy()[
            1:
        ],
        torch.from_dlpack,
    ]
    held = []
    with Loader(dataset, batch_size=8, device="cpu", **work, **pool) as loader:
        for _ in range(2):
            for number, batch in enumerate(loader):
                if number % 3:
                    view = ways[number % 4](batch["image"])
                    held.append((view, torch.as_tensor(view).clone()))
    gc.collect()
    assert all(torch.equal(torch.as_tensor(view), copy) for view, copy in held)


def test_holding_every_batch_takes_bounded_shared_memory_and_no_descriptors(dataset):
    gc.collect()
    before, descriptors = len(shared_memory()), len(os.listdir("/dev/fd"))
    with Loader(dataset, batch_size=8, size=64, workers=1, device="cpu") as loader:
        held = [*loader, *loader]
        assert len(os.listdir("/dev/fd")) < descriptors + 12
    assert (len(held), len(shared_memory()) - before) == (160, MOST_BORROWED)


def test_a_fork_keeps_the_batch_that_it_inherited(dataset):
    batches = iter(Loader(dataset, batch_size=8, size=64, workers=1, device="cpu"))
    images = next(batches)["image"].numpy()
    expected, (wait, go) = images.copy(), os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(int((images != expected).any()))
    del images
    sum(1 for _ in batches)
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_samples_that_a_transform_keeps_are_not_overwritten(dataset):
    kept = []

    def keeping(sample, rng):
        kept.append((sample["image"], sample["image"].clone()))
        return sample | {"sound": all(torch.equal(*pair) for pair in kept[::37])}

    for batch in Loader(dataset, batch_size=8, reuse=Reuse(2, 50), transform=keeping):
        assert batch["sound"].all()


def test_a_size_that_is_no_longer_asked_for_is_given_up():
    pool = buffers.Pool()
    address = pool.lend(4 << 20).ctypes.data
    assert pool.lend(4 << 20).ctypes.data == address
    small = [pool.lend(1 << 17).ctypes.data for _ in range(300)]
    assert len({*small}) == 1 and buffers.slot_at(address) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small /dev/shm")
def test_it_needs_no_room_in_dev_shm_and_leaves_nothing_there(dataset):
    code = (
        "import fmtbench, os, sys\n"
        "settings = {'size': 300, 'reuse': fmtbench.Reuse(2), 'executor': 'process'}\n"
        "loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), **settings)\n"
        "print(sum(batch['image'].nbytes for batch in list(loader)) >> 20, os.listdir('/dev/shm'))"
    )
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m x /dev/shm && "$@"', "sh"]
    printed = subprocess.check_output([*small, sys.executable, "-c", code, dataset.path], text=True)
    assert printed.split() == ["329", "[]"]


def test_a_limit_on_shared_memory_is_named():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        with pytest.raises(fmtbench.StorageError, match=r"shared memory.*executor='thread'"):
            buffers.Pool(shared=True).lend(2 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_batches_from_one_read_share_no_storage(many):
    loader = fmtbench.Loader(fmtbench.open(many / "hdf5"), 25, workers=2, executor="thread")
    for _ in range(2):  # The second pass finds the files cached, and reads batches together.
        batches = [*loader]
    tensors = [tensor for batch in batches for tensor in batch.values()]
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
    held = [batch["image"].numpy() for number, batch in enumerate(batches) if number % 4]
    expected = [array.copy() for array in held]
    for batch in batches[::4]:
        batch["image"].share_memory_()  # As a multiprocessing queue does.
    del batches, batch, tensors
    assert len([*loader]) == 40
    np.testing.assert_array_equal(held, expected)
