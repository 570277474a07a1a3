"""Several ranks: what each gets, and what gathering their batches gives."""

import json
from itertools import zip_longest

import pytest
from helpers import flat, indices_of, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import fmtbench
from fmtbench import DataLoader, Loader, Reuse


def gathered(loaders):
    """As `gather_for_metrics` does it: each step's batches end to end, less the padding."""
    plan, steps = (
        loaders[0]._epochs.final_plan,
        zip_longest(*map(indices_of, loaders), fillvalue=[]),
    )
    return flat(flat(step)[: plan.padded.get(number)] for number, step in enumerate(steps))


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 5), st.sampled_from([None, "pad"]))
@settings(max_examples=60)
def test_unshuffled_batches_gather_to_each_sample_once_in_order(count, size, world, uneven):
    options = {"shuffle": False, "world_size": world, "uneven": uneven, "workers": 0}
    loaders = [Loader(range(count), size, rank=rank, **options) for rank in range(world)]
    assert gathered(loaders) == [*range(count)]
    if uneven or (size > 1 and count >= world):
        assert len({*map(len, loaders)}) == 1, "a collective in the loop would hang"
    if not uneven:
        assert sorted(flat(flat(map(indices_of, loaders)))) == [*range(count)]


def test_a_data_loader_deals_them_in_the_same_way():
    loaders = [DataLoader(range(101), 10, rank=rank, world_size=2) for rank in (0, 1)]
    assert flat(flat(map(list, zip(*loaders, strict=True)))) == [*range(101)]


@pytest.mark.parametrize(("name", "reader"), [("hdf5", "direct"), ("pickle", "library")])
@pytest.mark.parametrize(("world", "size", "capacity"), [(3, 16, 100), (7, 2, 40), (6, 64, None)])
def test_padding_comes_last_under_a_block_shuffle(many, name, reader, world, size, capacity):
    dataset = fmtbench.open(many / name, reader)
    options = {"shuffle": "block", "reuse": Reuse(1, capacity), "world_size": world, "workers": 0}
    loaders = [Loader(dataset, size, rank=rank, **options) for rank in range(world)]
    assert sorted(gathered(loaders)) == [*range(1000)]


@pytest.mark.parametrize("worlds", [(2, 3), (3, 1), (1, 4)])
def test_an_unshuffled_epoch_resumes_on_other_ranks(worlds):
    def ranks(world):
        options = {"shuffle": False, "world_size": world, "workers": 0}
        return [Loader(range(101), 4, rank=rank, **options) for rank in range(world)]

    before, seen = ranks(worlds[0]), []
    for batches in [*map(iter, before)]:
        seen += flat(next(batches)["index"].tolist() for _ in range(3))
    for loader in (after := ranks(worlds[1])):
        loader.load_state_dict(before[0].state_dict())
    assert sorted(seen) + gathered(after) == [*range(101)]


GROUP = """
import json, os, sys
import torch, fmtbench
from torch import distributed

rank = int(os.fork() == 0)
distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)

def taken(loader):
    return [n for b in loader for n in (b["index"] if isinstance(b, dict) else b).tolist()]

found = {}
if rank == 0:
    found["alone"] = taken(fmtbench.Loader(range(101), 8, shuffle=False, workers=0))
found["asked"] = taken(fmtbench.Loader(range(101), 8, shuffle=False, uneven="exact", workers=0))
for run, seed in enumerate([1, 1, 2]):
    torch.manual_seed(seed + 10 * rank)
    found[f"Loader {run}"] = taken(fmtbench.Loader(range(100), 8, workers=0))
    found[f"DataLoader {run}"] = taken(
        fmtbench.DataLoader(range(100), 8, True, rank=rank, world_size=2)
    )
both = [None, None]
distributed.all_gather_object(both, found)
if not rank:
    os.wait()
    print(json.dumps(both), flush=True)
os._exit(0)
"""


def test_ranks_of_a_real_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = json.loads(run_python(GROUP, tmp_path).splitlines()[-1])
    assert first["alone"] == [*range(101)]
    assert sorted(first["asked"] + second["asked"]) == [*range(101)]
    for name in ("Loader", "DataLoader"):
        one, same, other = (first[f"{name} {run}"] + second[f"{name} {run}"] for run in range(3))
        assert one == same != other
        assert sorted(one) == sorted(other) == [*range(100)]
