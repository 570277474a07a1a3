"""fixtures/epochs-1.json was written by the first release."""

import functools
import json
from pathlib import Path

import pytest
from released_epochs import convert, digest, loader

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/epochs-1.json").read_text())


@pytest.fixture(scope="module")
def dataset_of(tmp_path_factory):
    return functools.cache(lambda kind: convert(tmp_path_factory.mktemp("released"), kind))


@pytest.mark.parametrize("pool", [{"workers": 0}, {"workers": 2, "executor": "process"}], ids=str)
@pytest.mark.parametrize("case", RECORDED)
def test_order_crops_and_saved_state_are_those_of_the_first_release(dataset_of, case, pool):
    (kind, name), recorded = case.split(", "), RECORDED[case]
    with loader(dataset_of(kind), name, **pool) as batches:
        batches.set_epoch(1)
        assert [*map(digest, batches)] == recorded["digests"]
        batches.load_state_dict(recorded["state"])
        assert [*map(digest, batches)] == recorded["digests"][2:]
