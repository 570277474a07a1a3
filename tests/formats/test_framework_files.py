"""Files that real TensorFlow and MindSpore wrote, by interop/make_*_fixture.py."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import readers_of

import fmtbench

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")


def assert_holds(samples, numbers):
    assert sorted(numbers) == [*range(6)]
    for sample, number in zip(samples, numbers, strict=True):
        image = torch.arange(144).reshape(6, 8, 3).permute(2, 0, 1) + number
        assert torch.equal(sample["image"], image.byte())
        assert sample["label"] == number % 3
        assert torch.equal(sample["box"], torch.arange(4) / 4 + number)
        assert sample["ids"].tolist() == [number, -1, 300, -70_000, 2**40]


@pytest.mark.parametrize("reader", readers_of("tfrecord"))
@pytest.mark.parametrize("kind", ["png", "raw", "gzip"])
def test_tfrecords_by_tensorflow(tmp_path, kind, reader):
    shutil.unpack_archive(FIXTURES / "by-tensorflow.zip", tmp_path)
    dataset = fmtbench.open(tmp_path / kind, reader)
    assert (dataset.format, dataset.reader) == ("tfrecord", "library" if kind == "gzip" else reader)
    assert_holds(dataset, range(6))


@pytest.mark.parametrize("reader", readers_of("mindrecord"))
@pytest.mark.parametrize("name", [".", "data.mindrecord0"])
def test_mindrecords_by_mindspore(tmp_path, name, reader):
    shutil.unpack_archive(FIXTURES / "by-mindspore.zip", tmp_path)
    dataset = fmtbench.open(tmp_path / name, reader)
    assert (dataset.format, dataset.reader) == ("mindrecord", reader)
    assert_holds(dataset, [*map(int, dataset.keys)])
