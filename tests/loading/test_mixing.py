"""A block shuffle over samples that lie sorted by class."""

import io
import tarfile

import numpy as np
import pytest
from helpers import picture

import fmtbench
from fmtbench import DataLoader, Loader, Reuse

pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A compressed shard for each of 40 classes."""
    root, stream = tmp_path_factory.mktemp("sorted"), io.BytesIO()
    picture(0, 8, 8).save(stream, "PNG")
    for label in range(40):
        with tarfile.open(root / f"{label:02d}.tar.gz", "w:gz") as tar:
            for number in range(50):
                for suffix, data in (("png", stream.getvalue()), ("cls", b"%d" % label)):
                    info = tarfile.TarInfo(f"{label}-{number}.{suffix}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    return root


def classes_in_a_batch(labels):
    """A global shuffle gives 32 of the 40 to a batch of 64."""
    labels = [*labels]
    assert np.bincount(np.concatenate(labels)).tolist() == [50] * 40
    return np.mean([len(each.unique()) for each in labels if len(each) == 64])


def test_streams_that_fit_are_mixed_fully(shards):
    dataset = fmtbench.open(shards)
    loader = Loader(dataset, 64, shuffle="block", workers=0)
    assert classes_in_a_batch(batch["label"] for batch in loader) > 30
    loader = DataLoader(fmtbench.ImageFolder(dataset, np.array), 64, "block")
    assert classes_in_a_batch(labels for _, labels in loader) > 30


def test_streams_that_do_not_fit_are_refused_and_the_advice_works(shards, tmp_path):
    options = {"batch_size": 64, "shuffle": "block", "reuse": Reuse(1, 400), "workers": 0}
    with pytest.raises(fmtbench.UnsupportedError, match=r"sorted by class.*convert.*capacity=2000"):
        Loader(fmtbench.open(shards), **options)
    fmtbench.convert(shards, tmp_path, formats="webdataset")
    for loader in (
        Loader(fmtbench.open(tmp_path / "webdataset", "library"), **options),
        Loader(fmtbench.open(shards), **options | {"reuse": Reuse(1, capacity=2000)}),
    ):
        assert classes_in_a_batch(batch["label"] for batch in loader) > 30


@pytest.mark.parametrize("capacity", [300, None])
def test_blocks_of_a_dataset_that_kept_its_order_shrink(shards, tmp_path, capacity):
    fmtbench.convert(shards, tmp_path, formats="hdf5", keep_order=True)
    dataset = fmtbench.open(tmp_path / "hdf5")
    loader = Loader(dataset, 64, shuffle="block", reuse=Reuse(1, capacity), workers=0)
    assert classes_in_a_batch(batch["label"] for batch in loader) > 25
    assert loader._epochs.planner.block > 1
