"""Small files that stand for much: each is read in proportion, or is refused quickly."""

import io
import struct
import sys
import tarfile
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from exports import image, put, refusal

import fmtbench
from fmtbench.storage import archives


def calls_in(source):
    """The work of opening it, counted in calls and lines so that no clock is needed."""
    count = 0

    def counted(*_):
        nonlocal count
        count += 1
        return counted

    sys.settrace(counted)
    try:
        with suppress(fmtbench.SourceError):
            fmtbench.open(source)
    finally:
        sys.settrace(None)
    return count


def wide_list(root, count):
    headings = "".join(f",c{number}" for number in range(count))
    return put(root / "a.csv", f"path,label{headings}\n" + f"a.png,1{',2' * count}\n")


def many_names(root, count):
    return put(root / "a.yaml", f"train: .\nnames: [{''.join(f'c{n},' for n in range(count))}c7]")


@pytest.mark.parametrize("write", [wide_list, many_names])
def test_ten_times_the_input_is_ten_times_the_work(tmp_path, write):
    image(tmp_path / "a.png")
    _, few, many = (calls_in(write(tmp_path, count)) for count in (8, 100, 1000))
    assert many < 11 * few


def test_links_that_double_at_every_level(tmp_path):
    for level in range(40):
        image(tmp_path / f"{level}/a.png")
        for name in "xy" * (level < 39):
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    assert "more than the limit of 16 ways" in refusal(tmp_path / "0")
    assert len(fmtbench.open(tmp_path / "37")) == 6


@pytest.mark.parametrize("given", ["", "a.tgz"])
def test_a_compressed_shard_has_the_limit_of_an_archive(tmp_path, monkeypatch, given):
    monkeypatch.setattr(archives, "FREE_BYTES", 1 << 20)
    with tarfile.open(tmp_path / "a.tgz", "w:gz", compresslevel=1) as archive:
        info = tarfile.TarInfo("0.bin")
        info.size = 16 << 20
        archive.addfile(info, io.BytesIO(bytes(info.size)))
    refusal(tmp_path / given)  # So that all is imported.
    tracemalloc.start()
    try:
        assert "100 times its own size" in refusal(tmp_path / given)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_small_tiff_that_claims_huge_tiles(tmp_path, dtype):
    tifffile.imwrite(
        stream := io.BytesIO(), np.ones((16, 16), dtype), tile=(16, 16), compression="zlib"
    )
    data = bytearray(stream.getvalue())
    for name in ("TileWidth", "TileLength"):
        tag = tifffile.TiffFile(io.BytesIO(data)).pages[0].tags[name]
        struct.pack_into("<I", data, tag.valueoffset, 40_000)
    put(tmp_path / "a.tif", bytes(data))
    assert "tiles of 40,000 x 40,000" in refusal(tmp_path, lambda path: fmtbench.open(path)[0])
