"""The life of a loader's workers."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    flat,
    forking,
    indices_of,
    is_gone,
    make_photos,
    resources,
    run_python,
    wait_until,
)

import fmtbench
from fmtbench import Loader, Reuse
from fmtbench import transforms as T
from fmtbench.core import buffers

SETTING = {"offset": 0}


@pytest.fixture
def dataset(many):
    return fmtbench.open(many / "hdf5")


def workers_of(loader):
    """During a pass."""
    batches = iter(loader)
    during = {child.pid for child in multiprocessing.active_children()} - workers_of.seen
    list(batches)
    return during


@pytest.fixture(autouse=True)
def other_tests_workers():
    gc.collect()
    workers_of.seen = {child.pid for child in multiprocessing.active_children()}


def reads_a_global(sample, rng):
    return sample | {"offset": SETTING["offset"]}


class Adds:
    offset = 0

    def __call__(self, sample, rng):
        return sample | {"offset": self.offset, "pid": os.getpid()}


def seen(loader, name):
    return {value for batch in loader for value in batch[name].tolist()}


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_are_kept_and_see_changes_to_our_transforms(dataset, start_method, method):
    start_method(method)
    crop = T.RandomResizedCrop(6)
    with Loader(dataset, transform=crop, workers=1) as loader:
        first = workers_of(loader)
        next(iter(loader))
        assert (loader.executor, len(first), workers_of(loader)) == ("process", 1, first)
        crop.size = (4, 4)
        assert {batch["image"].shape[2:] for batch in loader} == {(4, 4)}
        # A fork is quick to make again, and the others are not.
        assert (workers_of(loader) == first) == (method != "fork")
    assert not any(map(psutil.pid_exists, first))


def test_shared_memory_is_no_file_where_python_lacks_the_call(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(buffers.anonymous_file()) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:fmtbench")
        assert not os.get_inheritable(file.fileno())


def test_a_script_with_no_main_guard_gets_processes_without_forking(many, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, sys, fmtbench\n"
        "multiprocessing.set_start_method('spawn')\n"
        "loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), size=4, workers=1)\n"
        "print(len(list(loader)), loader.executor)\n"
        "print(fmtbench.Loader(loader.dataset, transform=lambda sample, rng: sample).executor)\n"
    )
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py", many / "hdf5"])
    assert printed.split() == [b"8", b"process", b"thread"]


@pytest.mark.parametrize(("persistent", "expected"), [(None, 1), (False, 1), (True, 0)])
def test_users_code_sees_changes_unless_workers_are_kept(
    dataset, monkeypatch, persistent, expected
):
    loader = Loader(dataset, transform=reads_a_global, persistent_workers=persistent)
    assert seen(loader, "offset") == {0}
    monkeypatch.setitem(SETTING, "offset", 1)
    assert seen(loader, "offset") == {expected}


def test_spawned_workers_start_once_and_are_sent_the_users_changes(dataset, start_method):
    start_method("spawn")
    adds = Adds()
    settings = {"workers": 1, "executor": "process", "cache": fmtbench.Cache()}
    with Loader(dataset, transform=adds, **settings) as loader:
        pids = seen(loader, "pid")
        adds.offset = 5
        assert (seen(loader, "offset"), seen(loader, "pid")) == ({5}, pids)
        assert loader.stats.cached == 1000


def test_changes_to_a_dataset_are_seen(photos):
    dataset = fmtbench.open(photos)
    part = fmtbench.subset(dataset, range(10))
    loader = Loader(fmtbench.concat([part]), executor="process")
    assert seen(loader, "label") == {0}
    part.indices[:] = 60
    assert seen(loader, "label") == {2}
    dataset.labels[:] = 1
    assert seen(loader, "label") == {1}


def test_closing_a_dataset_frees_the_files_that_idle_workers_hold(dataset):
    loader = Loader(dataset, size=4)
    pids = workers_of(loader)
    dataset.close()
    assert pids and not any(map(psutil.pid_exists, pids))
    assert len(flat(indices_of(loader))) == 1000


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("reuse", [None, Reuse(2, 500)])
@pytest.mark.parametrize("ending", ["close", "collection", "interrupt"])
def test_nothing_outlives_a_loader(dataset, monkeypatch, executor, reuse, ending):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = resources()
    loader = Loader(dataset, size=32, reuse=reuse, workers=2, executor=executor)
    gc.disable()
    try:
        sum(1 for _ in loader), next(iter(loader))
        assert resources() != before
        if ending == "close":
            loader.close()
        elif ending == "collection":
            del loader
        else:
            monkeypatch.setattr("fmtbench.loading.pipeline.Pipeline._wait", interrupt)
            with pytest.raises(KeyboardInterrupt):
                list(loader)
        assert resources() == before
    finally:
        gc.enable()


def test_a_worker_that_dies_while_idle_is_an_error_once(dataset):
    loader = Loader(dataset, size=4, workers=2)
    os.kill(min(workers_of(loader)), signal.SIGKILL)
    with pytest.raises(fmtbench.WorkerError, match="signal 9"):
        list(loader)
    assert len(flat(indices_of(loader))) == 1000


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_work_that_a_left_pass_had_queued_is_dropped(dataset, tmp_path, executor):
    def slow(samples):
        time.sleep(0.3)
        (tmp_path / str(time.monotonic_ns())).touch()

    settings = {"workers": 1, "executor": executor, "persistent_workers": True}
    with Loader(dataset, collate=slow, **settings) as loader:
        next(iter(loader))
        iter(loader)
        assert len([*tmp_path.iterdir()]) < 3


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_idle_workers_end_with_a_killed_parent_that_has_another_fork(many, method):
    code = (
        "import fmtbench, multiprocessing, os, sys, time\n"
        f"multiprocessing.set_start_method({method!r})\n"
        "loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), size=4, workers=1); list(loader)\n"
        "if other := os.fork():\n"
        "    print(other, multiprocessing.active_children()[0].pid, flush=True)\n"
        "time.sleep(100)"
    )
    arguments = [sys.executable, "-c", code, many / "lmdb"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as parent:
        other, worker = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        parent.kill()
    try:
        wait_until(lambda: is_gone(worker), 10)
    finally:
        other.kill()


def test_a_fork_of_the_program_has_workers_of_its_own_and_spares_the_parents(many):
    code = """
import fmtbench, os, sys
loader = fmtbench.Loader(fmtbench.open(sys.argv[1]), size=4)
list(loader)
if not os.fork():
    print(len(list(loader)), flush=True)
    sys.exit()
print(os.wait()[1], len(list(loader)))
"""
    assert run_python(forking(code), many / "hdf5").split() == ["8", "0", "8"]


@pytest.mark.parametrize("imported", ["", "import fmtbench.loading.loader"])
def test_a_plain_fork_after_a_parallel_torch_call_does_not_hang(tmp_path, imported):
    fmtbench.convert(make_photos(tmp_path / "in", 40, 200, 200), tmp_path, size=200, formats="hdf5")
    code = f"""
import os, signal, sys, torch
{imported}
torch.set_num_threads(2)
torch.rand(2_000_000).exp()
if not os.fork():
    signal.alarm(40)
    import fmtbench
    dataset, scale = fmtbench.open(sys.argv[1]), fmtbench.transforms.ToFloat()
    planar = dict(size=150, memory_format=torch.contiguous_format)
    for more in (dict(), dict(preload=True), planar):
        for batch in fmtbench.Loader(dataset, batch_size=20, workers=0, **more):
            scale(batch)
    dataset.__getitems__(range(20))
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python(code, tmp_path / "hdf5").split() == ["0"]


def test_a_fork_while_threads_read_through_the_lmdb_library(many):
    code = """
import fmtbench, numpy, signal, sys, threading
signal.alarm(100)
dataset = fmtbench.open(sys.argv[1], "library")
def read():
    while True:
        dataset.read(numpy.arange(1000))
for _ in range(3):
    threading.Thread(target=read, daemon=True).start()
sys.setswitchinterval(1e-4)
part = fmtbench.subset(dataset, range(5))
print(sum(len(list(fmtbench.Loader(part, workers=1, executor="process"))) for _ in range(12)))
"""
    assert run_python(forking(code), many / "lmdb").split() == ["12"]


def test_worker_threads_start_no_openmp_teams(many):
    code = """
import fmtbench, psutil, sys, torch
torch.set_num_threads(8)
step = fmtbench.transforms.Apply(lambda image: torch.ones(200_000).exp().mean() * image)
whole = fmtbench.open(sys.argv[1])
dataset = fmtbench.subset(whole, whole.traits.order[:64])  # One file, which one thread opens.
before = psutil.Process().num_threads()
loader = fmtbench.Loader(dataset, batch_size=4, transform=step, workers=4, executor="thread")
print(max(psutil.Process().num_threads() for _ in loader) - before, torch.get_num_threads())
"""
    assert run_python(code, many / "hdf5").split() == ["4", "8"]


def test_a_worker_never_frees_its_parents_garbage(dataset, tmp_path):
    class OnTheGpu:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        garbage = OnTheGpu()
        garbage.cycle = garbage
        del garbage
        list(Loader(dataset, collate=lambda samples: gc.collect(), executor="process"))
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_large_messages_cross_in_both_directions_without_deadlock():
    texts = [{"text": str(n) * 200_000, "array": np.full(300_000, n)} for n in range(40)]
    for batch in Loader(texts, batch_size=4, reuse=Reuse(2), workers=2, executor="process"):
        assert batch["text"] == [texts[index]["text"] for index in batch["index"]]
        assert torch.equal(batch["array"], batch["index"][:, None].expand(-1, 300_000))
