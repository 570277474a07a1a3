"""Seeded damage to the input of each parser."""

import os
import pickle
import random
import tracemalloc

import fuzz
import pytest

import fmtbench


def damaged(data, rng):
    data = bytearray(data)
    # Most of a page or a block is padding, which no parser looks at.
    places = [at for at, byte in enumerate(data) if byte]
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(places[: rng.choice([40, 400, len(places)])])
        change = rng.choice([b"", b"\0", b"\xff" * 4, b"\x7f", b"9" * 9, rng.randbytes(1)])
        data[at : at + rng.choice([len(change)] * 6 + [1, len(data)])] = change
    return bytes(data)


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_damage_is_an_error_and_takes_little_memory(tmp_path_factory, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    # `tmp_path` is named like a test split, so each opening would look at its many neighbours.
    folder = tmp_path_factory.mktemp("damaged")
    seeds, rng = fuzz.seeds(name, folder), random.Random(0)
    assert fuzz.attempt(name, folder, seeds[0])
    tracemalloc.start()
    try:
        opened = [fuzz.attempt(name, folder, damaged(rng.choice(seeds), rng)) for _ in range(60)]
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert not all(opened)


def nested(depth):
    value = [1]
    for _ in range(depth):
        value = [value] * 50
    return value


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".",
        b"\x80\x02]r\xff\xff\xff\x7f.",
        b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
        pickle.dumps(nested(7)),
        pickle.dumps([1]) * 2,
    ],
    ids=["length", "memo", "bytearray", "nesting", "two pickles"],
)
def test_pickles_that_claim_more_than_they_hold(tmp_path, data):
    (tmp_path / "batch").write_bytes(data)
    with pytest.raises(fmtbench.SourceError, match="as pickle"):
        fmtbench.open(tmp_path / "batch")
