"""Files of each released version, which every later one must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import readers_of

import fmtbench
from fmtbench.bench.results.file import Results
from fmtbench.conversion.verify import damage_in
from fmtbench.formats import READERS

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["hdf5", "lmdb", "pickle", "webdataset", "zarr"])
@pytest.mark.parametrize("reader", READERS)
def test_datasets_of_version_1(tmp_path, name, reader):
    shutil.unpack_archive(FIXTURES / "datasets-1.zip", tmp_path)
    assert damage_in(tmp_path / name) == []
    dataset = fmtbench.open(tmp_path / name, reader)
    assert (dataset.classes, sorted(dataset.keys)) == (["even", "odd"], list("01234"))
    for number, sample in zip(map(int, dataset.keys), dataset, strict=True):
        assert torch.equal(sample["image"], torch.arange(48).reshape(3, 4, 4).byte() + number)
        assert torch.equal(sample["vector"], torch.arange(40.0) * number)
        assert sample["label"] == number % 2


@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize("name", ["tfrecord", "mindrecord", "caffe", "pickle"])
def test_more_datasets_of_version_1(tmp_path, name):
    """The pickle is of protocol 0."""
    shutil.unpack_archive(FIXTURES / "more-datasets-1.zip", tmp_path)
    assert damage_in(tmp_path / name) == []
    for reader in readers_of(name):
        dataset = fmtbench.open(tmp_path / name, reader)
        assert (dataset.classes, sorted(dataset.keys)) == (["even", "odd"], list("01234"))
        for number, sample in zip(map(int, dataset.keys), dataset, strict=True):
            assert torch.equal(sample["image"], torch.arange(192).reshape(3, 8, 8).byte() + number)
            assert name == "caffe" or torch.equal(sample["vector"], torch.arange(40.0) * number)
            assert sample["label"] == number % 2


def test_results_of_version_1_with_clients(cli):
    result = cli("report", FIXTURES / "results-1-clients.json")
    assert (result.status, "each client" in result.out) == (0, True)


def test_results_of_version_1(cli, tmp_path):
    result = cli("report", FIXTURES / "results-1.json", "--out", tmp_path)
    assert (result.status, "What to use" in result.out) == (0, True)
    # Its four cases, and the two that are advised, which version 1 left out of this table.
    assert (tmp_path / "results.csv").read_text().count(",ok,") == 6
    assert list(json.loads((tmp_path / "advice.json").read_text())) == ["ssd", "network"]


def test_results_of_version_1_compare_with_their_rewrite(cli, tmp_path):
    Results.read(FIXTURES / "results-1.json").write(tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())["version"] == 2
    result = cli("report", FIXTURES / "results-1.json", tmp_path, "--fail-on-regression")
    assert (result.status, result.out.count("1.0x"), "unlike" in result.out) == (0, 4, False)
