import mmap
import multiprocessing
import os

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmtbench
from fmtbench.core.buffers import gather
from fmtbench.core.index import RANGE
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.storage import pagecache
from fmtbench.storage.disk import Disk
from fmtbench.storage.files import RangedFiles
from fmtbench.storage.handles import LIMIT
from fmtbench.storage.mounts import mount_of


def ranged(folder, contents, warm):
    paths = [str(folder / str(number)) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        with open(path, "wb") as file:
            file.write(content)
    disk = type("Fixed", (Disk,), {"warm": warm})(folder)
    return RangedFiles(disk, paths, [*map(len, contents)])


@pytest.fixture(scope="module", params=[False, True], ids=["read", "mapped"])
def three_files(request, tmp_path_factory):
    contents = [np.random.default_rng(number).bytes(60_000) for number in range(3)]
    return ranged(tmp_path_factory.mktemp("ranges"), contents, request.param), contents


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 40_000), st.integers(1, 20_000)), min_size=1
    )
)
def test_any_ranges_read_right(three_files, ranges):
    files, contents = three_files
    expected = [contents[file][offset : offset + length] for file, offset, length in ranges]
    assert files.read_bytes(np.array(ranges, RANGE)) == expected


def test_neighbours_are_merged_into_one_read(tmp_path, monkeypatch):
    files, real, calls = ranged(tmp_path, [bytes(100_000)], warm=False), os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or real(*arguments))
    ranges = [(0, 2000, 1000), (0, 0, 1000), (0, 1000, 1000), (0, 90_000, 1000)]
    assert files.read_rows(np.array(ranges, RANGE), 1000).shape == (4, 1000)
    assert len(calls) == 2


@pytest.mark.parametrize("warm", [False, True])
def test_open_files_stay_bounded_over_10_000_shards(tmp_path, warm):
    files = ranged(tmp_path, [b"%05d" % number for number in range(10_000)], warm)
    before = psutil.Process().num_fds()
    for numbers in np.random.default_rng(0).permutation(10_000).reshape(5, -1):
        ranges = np.array([(number, 0, 5) for number in numbers], RANGE)
        for _ in range(2):
            assert [*map(int, files.read_bytes(ranges))] == numbers.tolist()
        assert psutil.Process().num_fds() <= before + LIMIT
    files.close()
    assert psutil.Process().num_fds() <= before


def test_a_few_pages_tell_roughly_how_much_is_cached(tmp_path):
    if mount_of(tmp_path).in_memory:
        pytest.skip("temporary files are not on a disk")
    with open(path := tmp_path / "file", "wb") as file:
        file.write(bytes(16 << 20))
        os.fsync(file.fileno())
        assert pagecache.cached_share([path], roughly=True) == 1
        os.posix_fadvise(file.fileno(), 4 << 20, 4 << 20, os.POSIX_FADV_DONTNEED)
    assert pagecache.cached_share([path], roughly=True) == pytest.approx(0.75, abs=0.04)


def test_eviction_is_seen_and_so_is_its_failure(tmp_path):
    if mount_of(tmp_path).in_memory:
        pytest.skip("temporary files are not on a disk")
    path = tmp_path / "just written"
    path.write_bytes(os.urandom(1 << 20))
    assert pagecache.cached_share([path]) == 1
    assert pagecache.evict([path]) == pagecache.cached_share([path]) == 0
    pagecache.load([path])
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped.read()
        assert pagecache.evict([path]) > 0.9


def test_memory_is_not_taken_for_a_disk():
    assert "not a disk" in mount_of("/dev/shm").describe()


def test_a_large_gather_also_works_in_a_fork():
    buffer = np.random.default_rng(0).integers(0, 256, 3_000_000, dtype=np.uint8)
    starts = np.arange(200)[::-1] * 13_001

    def check():
        assert np.array_equal(
            gather(buffer, starts, 12_288), [buffer[s : s + 12_288] for s in starts]
        )

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.mount
def test_reading_ahead_saves_requests_only_where_all_will_fit_and_be_wanted(many, monkeypatch):
    def requests(samples=None, **settings):
        profile = Profile(0, None, None, "block")
        with (
            EmulatedDisk(many, profile) as disk,
            fmtbench.open(disk.path / "webdataset") as dataset,
        ):
            loader = fmtbench.Loader(dataset, batch_size=8, workers=0, **settings)
            loader.truncate(samples)
            assert [batch["label"].tolist() for batch in loader]
            return disk.counters().requests

    plain = requests(read_ahead=False)
    assert requests() < plain / 5
    assert requests(400) == requests(400, read_ahead=False)
    monkeypatch.setattr("fmtbench.storage.files.spare_memory", lambda: 1_000_000)
    assert requests() == plain
