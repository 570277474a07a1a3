"""Both directions with real MindSpore. `make interop` builds the environment."""

import io
import json
import struct

import numpy as np
import pytest
from mindspore.dataset import MindDataset, PKSampler
from mindspore.mindrecord import FileReader, FileWriter
from PIL import Image

import fmtbench


def pages_in(path):
    with open(path, "rb") as file:
        return json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))["page"]


def assert_holds(row, sample, encoding):
    for name, expected in sample.items():
        value = row[name]
        if name in ("image", "mask"):
            value = (
                Image.open(io.BytesIO(value)) if encoding == "png" else np.frombuffer(value, "u1")
            )
        assert np.array_equal(np.ravel(value), np.ravel(expected)), name


@pytest.mark.parametrize("encoding", ["raw", "png"])
def test_mindspore_reads_ours(samples, tmp_path, encoding):
    # One row is larger than two pages.
    large = np.random.default_rng(1).integers(0, 256, (1700, 1800, 3), dtype=np.uint8)
    samples = [*samples]
    samples[60] = samples[60] | (
        {"image": large, "mask": large[..., 0]} if encoding == "png" else {}
    )
    fmtbench.convert(
        samples, tmp_path, formats="mindrecord", encoding=encoding, shards=3, keep_order=True
    )
    files = sorted(map(str, tmp_path.glob("mindrecord/*.mindrecord")))
    assert min(len(pages_in(file)) for file in files) > 2
    rows = MindDataset(files, shuffle=False).create_dict_iterator(num_epochs=1, output_numpy=True)
    for row, sample in zip(rows, samples, strict=True):
        assert_holds(row, sample, encoding)
    reader = FileReader(files[1], num_consumer=1)
    for row, sample in zip(reader.get_next(), samples[50:100], strict=True):
        assert_holds(row, sample, encoding)
    reader.close()
    by_class = MindDataset(files, sampler=PKSampler(1, class_column="label"))
    assert by_class.get_dataset_size() == len(samples)


def test_fields_with_unusual_names_and_no_scalars(tmp_path):
    for number, sample in enumerate(
        [{"a-b": np.arange(3), "größe": 1}, {"a": np.ones(2)}, {"a": 1}]
    ):
        out = fmtbench.convert([sample] * 3, tmp_path / str(number), formats="mindrecord")
        for found in fmtbench.open(out.datasets["mindrecord"], "library"):
            assert all(np.array_equal(found[name], value) for name, value in sample.items())


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_we_read_mindspores(samples, tmp_path, reader):
    writer = FileWriter(str(tmp_path / "data.mindrecord"), shard_num=3)
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 19)
    schema = {
        "data": {"type": "bytes"},
        "label": {"type": "int32"},
        "file_name": {"type": "string"},
    }
    schema |= {"ids": {"type": "int64", "shape": [-1]}, "box": {"type": "float32", "shape": [4]}}
    writer.add_schema(schema | {"weight": {"type": "float64"}})
    rows = []
    for number, sample in enumerate(samples):
        Image.fromarray(sample["image"]).save(stream := io.BytesIO(), "PNG")
        ids = sample["ids"] >> np.arange(30) * 2
        rows.append(sample | {"data": stream.getvalue(), "file_name": str(number), "ids": ids})
    # In several writes, each of which adds to the pages of every shard.
    for first in range(0, len(rows), 40):
        writer.write_raw_data(
            [{n: row[n] for n in [*schema, "weight"]} for row in rows[first : first + 40]]
        )
    writer.commit()
    assert len(pages_in(tmp_path / "data.mindrecord2")) > 3
    for path in (tmp_path, tmp_path / "data.mindrecord0"):
        dataset = fmtbench.open(path, reader)
        assert (dataset.reader, sorted(map(int, dataset.keys))) == (reader, [*range(150)])
        for key, found in zip(dataset.keys, dataset, strict=True):
            row = rows[int(key)]
            assert np.array_equal(found["image"].permute(1, 2, 0), row["image"])
            assert all(np.array_equal(found[n], row[n]) for n in ("label", "box", "ids", "weight"))
