"""Parquet as other tools write it. The conformance tests cover the rest."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import picture
from PIL import Image
from pyarrow import parquet

import fmtbench

COUNT = 12


def png(number):
    stream = io.BytesIO()
    picture(number % 10).save(stream, "PNG")
    return stream.getvalue()


def write(path, images=None, **options):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["z", "a"]}}
    columns = {
        "image": images or [{"bytes": png(n), "path": f"{n}.png"} for n in range(COUNT)],
        "label": [n % 2 for n in range(COUNT)],
        "caption": [f"第 {n}\n张" for n in range(COUNT)],
        "vector": pa.array([[n / 2] * 40 for n in range(COUNT)], pa.list_(pa.float32())),
        "objects": [{"bbox": [[1.0, 2.0, 3.0, 4.0]] * n} for n in range(COUNT)],
    }
    table = pa.table(
        columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(table, path, row_group_size=5, **options)
    return path


@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize(
    ("options", "reader"),
    [({"compression": "none", "use_dictionary": ["image.bytes"]}, "direct"), ({}, "library")],
)
def test_it_is_read_directly_where_the_bytes_allow(tmp_path, options, reader):
    dataset = fmtbench.open(write(tmp_path / "train-0.parquet", **options))
    assert (dataset.reader, dataset.classes, dataset.keys[3]) == (reader, ["z", "a"], "3.png")
    assert "objects/bbox" in dataset.notes[-1]
    [batch] = fmtbench.Loader(dataset, workers=2)
    for row, number in enumerate(batch["index"].tolist()):
        assert np.array_equal(batch["image"][row].permute(1, 2, 0), picture(number % 10))
        assert (batch["label"][row], batch["text"][row]) == (number % 2, f"第 {number}\n张")
        assert torch.equal(batch["vector"][row], torch.full((40,), number / 2))


def test_an_image_that_is_only_a_path_is_not_opened(tmp_path):
    picture(0).save(tmp_path / "a.png")
    images = [{"bytes": None, "path": str(tmp_path / "a.png")}] * COUNT
    with pytest.raises(fmtbench.SourceError, match="neither image files nor numbers"):
        fmtbench.open(write(tmp_path / "a.parquet", images))


def test_a_truncated_file_is_named(tmp_path):
    path = write(tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(fmtbench.SourceError, match=r"Cannot read .*a\.parquet as parquet"):
        fmtbench.open(path)


@pytest.mark.parametrize("mode", ["rgb", "gray", "gray16"])
@pytest.mark.parametrize("size", [None, 8])
def test_raw_pixels_are_written_as_files_that_pillow_opens(tmp_path, mode, size):
    masks = [np.full((9 + n, 9), -n, np.int32) for n in range(2)]
    samples = [{"image": picture(n, 9 + n, 9), "mask": masks[n]} for n in range(2)]
    fmtbench.convert(samples, tmp_path, formats="parquet", encoding="raw", mode=mode, size=size)
    rows = parquet.read_table(tmp_path / "parquet/shard-00000.parquet").to_pylist()
    for row, sample in zip(rows, fmtbench.open(tmp_path / "parquet"), strict=True):
        image, mask = (Image.open(io.BytesIO(row[name]["bytes"])) for name in ("image", "mask"))
        assert np.array_equal(np.atleast_3d(image), sample["image"].permute(1, 2, 0))
        assert np.array_equal(mask, sample["mask"])


def test_each_configuration_is_a_dataset_of_its_own(tmp_path):
    for name in ("cropped", "full"):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "train-00000-of-00001.parquet")
    with pytest.raises(fmtbench.SourceError, match=f"Give {tmp_path}/cropped as the source"):
        fmtbench.open(tmp_path)
    result = fmtbench.convert([*tmp_path.iterdir()], tmp_path / "out", formats="hdf5", workers=1)
    assert (len(fmtbench.open(tmp_path / "cropped")), result.count) == (COUNT, 2 * COUNT)


def test_a_folder_reads_as_pyarrow_reads_it(tmp_path):
    table = pa.table({"image": [*map(png, range(4))], "label": ["a b", "c"] * 2, "n": range(4)})
    parquet.write_to_dataset(table, tmp_path, partition_cols=["label"])
    parquet.write_metadata(table.schema, tmp_path / "_metadata")
    (tmp_path / "_temporary").mkdir()
    parquet.write_table(table, tmp_path / "_temporary/part-0.parquet")
    dataset = fmtbench.open(tmp_path)
    theirs = parquet.read_table(tmp_path).select(["label", "n"]).to_pylist()
    assert [{"label": dataset.classes[s["label"]], "n": s["n"]} for s in dataset] == theirs
    assert "_metadata file (1)" in " ".join(dataset.notes)
