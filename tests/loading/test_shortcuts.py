"""Quicker ways through the pipeline give the batches that the usual way does."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import fmtbench
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.loading import pipeline
from fmtbench.loading.reuse.ring import Ring
from fmtbench.storage import pagecache
from fmtbench.transforms import Normalize, RandomResizedCrop


@pytest.fixture
def through_the_ring():
    """Here each test decides."""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_block_shuffle_of_data_in_memory_needs_no_ring(tmp_path, monkeypatch, workers):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (side, 20, 3), np.uint8) for side in rng.integers(9, 30, 300)]
    fmtbench.convert(images, tmp_path, formats="hdf5", encoding="raw")
    dataset = fmtbench.open(tmp_path / "hdf5")
    options = {"shuffle": "block", "transform": RandomResizedCrop(8), "workers": workers, "seed": 0}
    pagecache.load(pagecache.files_under(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(Ring, "begin")
        direct = list(fmtbench.Loader(dataset, 16, **options))
    monkeypatch.setattr(ConvertedDataset, "in_memory", lambda _: False)
    torch.testing.assert_close(direct, list(fmtbench.Loader(dataset, 16, **options)))


def test_files_that_are_not_cached_are_not_in_memory(tmp_path):
    fmtbench.convert(np.zeros((50, 64, 64, 3), np.uint8), tmp_path, formats="hdf5", encoding="raw")
    dataset = fmtbench.open(tmp_path / "hdf5")
    if pagecache.evict(pagecache.files_under(tmp_path)) > 0.5:
        pytest.skip("this folder's files cannot be evicted")
    assert not dataset.in_memory()


@pytest.mark.parametrize("scaling", [None, Normalize(0.5, 0.25, torch.bfloat16)])
@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(2, capacity=150, cache="encoded")])
def test_small_batches_that_share_a_call(many, tmp_path, monkeypatch, executor, scaling, reuse):
    fmtbench.convert(many / "photos", tmp_path, formats="hdf5", size=8, encoding="jpeg")
    options = {"workers": 1, "executor": executor, "batch_transform": scaling, "seed": 0}
    dataset, called = fmtbench.open(tmp_path / "hdf5"), set()
    loader = fmtbench.Loader(dataset, 3, reuse=reuse, **options)
    start = pipeline.Pipeline._start
    monkeypatch.setattr(
        pipeline.Pipeline, "_start", lambda self, call: called.add(call.method) or start(self, call)
    )
    shared = list(loader)
    assert "together" in called
    monkeypatch.setattr(pipeline, "batches_in_a_call", lambda *_: 1)
    loader.set_epoch(0)
    torch.testing.assert_close(shared, list(loader), rtol=0, atol=0)


@given(st.integers(1, 3), st.integers(40, 900), st.integers(2, 9), st.integers(1, 4), st.booleans())
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_the_ring_has_room_for_calls_of_several_batches(
    many, monkeypatch, times, capacity, size, workers, paired
):
    assume(capacity > (times + 2) * size)
    monkeypatch.setattr(ConvertedDataset, "in_memory", lambda _: False)
    options = {"reuse": fmtbench.Reuse(times, capacity, "encoded"), "shuffle": "block", "size": 4}
    options |= {"pairs": fmtbench.Pairs(0.5) if paired else None, "executor": "thread", "seed": 0}
    dataset = fmtbench.open(many / "hdf5")
    alone, shared = (fmtbench.Loader(dataset, size, workers=n, **options) for n in (0, workers))
    assert torch.equal(*(torch.cat([b["image"] for b in each]) for each in (alone, shared)))


@pytest.mark.parametrize("name", ["hdf5", "webdataset", "caffe"])
def test_raw_images_become_floats_from_where_they_lie(photos, tmp_path, monkeypatch, name):
    fmtbench.convert(photos, tmp_path, formats=name, size=(9, 11), shards=3)
    dataset = fmtbench.subset(fmtbench.open(tmp_path / name), range(60, 0, -1))
    scaling, taken = Normalize((0.1, 0.2, 0.3), (0.5, 0.25, 2)), []
    expected = [*map(scaling, fmtbench.Loader(dataset, 7, seed=0, workers=0))]
    usual = Normalize.of_scattered
    monkeypatch.setattr(Normalize, "of_scattered", lambda *given: taken.append(1) or usual(*given))
    found = [*fmtbench.Loader(dataset, 7, seed=0, workers=0, batch_transform=scaling)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    # Caffe's are planes of BGR.
    assert ([*found[0]], bool(taken)) == ([*expected[0]], name != "caffe")
