import functools
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import make_photos
from hypothesis import settings
from stand_in import as_gpu

import fmtbench
from fmtbench.cli import main
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
from fmtbench.formats import EVERY_FORMAT

# For the processes that run tests side by side, whose idle OpenMP threads would spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests give workers local functions. Those of the other start methods ask for them.
if sys.platform == "linux" and sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork")
# A shell's background job ignores Ctrl-C, and so would the programs that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def why_no_mounts():
    with tempfile.TemporaryDirectory() as folder:
        try:
            EmulatedDisk(Path(folder), PROFILES["nfs-1g"]).close()
        except fmtbench.Error as error:
            return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
    if item.get_closest_marker("mount") and why_no_mounts():
        pytest.skip(why_no_mounts())


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        temporary = str(tmp_path_factory.mktemp("tmp"))
        patch.setenv("TMPDIR", temporary)
        patch.setattr(tempfile, "tempdir", temporary)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_seed():
    """A loader's default seed is torch's, which would else be whatever the last test had set."""
    torch.default_generator.manual_seed(12345)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """61 images of 24x32 in three classes. Do not change them."""
    return make_photos(tmp_path_factory.mktemp("photos"), 61)


@pytest.fixture(scope="session")
def converted(photos, tmp_path_factory):
    """The folder of `photos` in every format, for an encoding."""

    @functools.cache
    def convert(encoding):
        out = tmp_path_factory.mktemp(encoding)
        fmtbench.convert(photos, out, formats=EVERY_FORMAT, encoding=encoding, shards=3)
        return out

    return convert


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    """1,000 tiny images, enough for blocks and rings, as raw pixels in every format."""
    root = tmp_path_factory.mktemp("many")
    fmtbench.convert(make_photos(root / "photos", 1000, 8, 8), root, size=8, shards=10)
    return root


@pytest.fixture
def gpu(monkeypatch):
    """The device "cuda" is then this stand-in, whose tensors are the CPU's."""
    return as_gpu(monkeypatch)


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    yield functools.partial(multiprocessing.set_start_method, force=True)
    if multiprocessing.get_start_method(allow_none=True) == "forkserver":
        # A process has one fork server, and trials are slow on one that has preloaded nothing.
        multiprocessing.forkserver._forkserver._stop()
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def cli(monkeypatch, capsys, start_method):
    """Runs the command in this process. An exception that escapes would be a traceback."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fmtbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
