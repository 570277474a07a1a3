import pytest

import fmtbench
from fmtbench.core import processes
from fmtbench.storage.mounts import Mount


@pytest.mark.parametrize(
    ("encoding", "cores", "ranks", "local", "expected"),
    [
        ("raw", 16, 1, True, (2, "thread")),
        ("raw", 16, 1, False, (6, "thread")),
        ("jpeg", 2, 1, True, (2, "thread")),
        ("jpeg", 2, 1, False, (6, "process")),
        ("jpeg", 16, 1, True, (16, "process")),
        ("jpeg", 16, 8, True, (2, "thread")),
        ("jpeg", 64, 1, False, (32, "process")),
    ],
)
def test_default_workers_follow_the_work_the_cores_and_the_storage(
    converted, monkeypatch, encoding, cores, ranks, local, expected
):
    path = converted(encoding) / "hdf5"
    monkeypatch.setattr(processes, "usable_cores", lambda: cores)
    monkeypatch.setattr(processes, "can_fork", lambda: True)
    monkeypatch.setattr(Mount, "local", local)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    loader = fmtbench.Loader(fmtbench.open(path))
    assert (loader.workers, loader.executor) == expected
