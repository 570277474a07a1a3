import csv
import json

import h5py
import numpy as np
import pytest
import torch
import webdataset
from helpers import picture, save

import fmtbench
from fmtbench.transforms import RandomHorizontalFlip, RandomResizedCrop

KEYS = ["a.jpg", "b 2.png", "狗.jpg", "d.jpg", "e.jpg"]
TEXTS = [
    "'a cat, as in b.jpg'",
    'two lines\n\n# and "quotes"; \x1b[31m\n',
    "一只狗 \u200f\u0643\u0644\u0628 " + "长" * 150_000,
    "",
    "007",
]


@pytest.fixture
def root(tmp_path):
    for number, key in enumerate(KEYS):
        save(tmp_path / "in" / key, picture(number))
    return tmp_path / "in"


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts_of(dataset, name="text"):
    found = {key: sample[name] for key, sample in zip(dataset.keys, dataset, strict=True)}
    return [found[key] for key in KEYS]


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("heading", ["caption", "Text", "prompt", None])
def test_a_column_of_a_list(root, delimiter, heading):
    rows = [("file", heading)] * bool(heading) + [*zip(KEYS, TEXTS, strict=True)]
    path = write_csv(root / "list.csv", rows, delimiter=delimiter)
    dataset = fmtbench.open(path, columns=None if heading else "text:text")
    assert ([*dataset.fields], dataset.classes) == (["image", "text"], [])
    assert texts_of(dataset) == TEXTS


def test_a_caption_may_come_first_and_beside_a_label(root):
    rows = [("caption", "file", "label"), *zip(TEXTS[::-1], KEYS, "xyxyx", strict=True)]
    path = write_csv(root / "list.csv", rows)
    assert texts_of(fmtbench.open(path)) == TEXTS[::-1]
    assert fmtbench.open(path).classes == ["x", "y"]
    assert [*fmtbench.open(path, columns="text:text").fields] == ["image", "text"]


def test_stray_quotes_are_kept_or_named(root):
    (root / "list.tsv").write_text('file\tcaption\na.jpg\t"Stop" sign\nd.jpg\ta 5" nail\n')
    assert [s["text"] for s in fmtbench.open(root / "list.tsv")] == ['"Stop" sign', 'a 5" nail']
    (root / "list.tsv").write_text('file\tcaption\na.jpg\t"Stop\nd.jpg\ta nail, 5"\n')
    with pytest.raises(fmtbench.SourceError, match="line 2: a quote is not closed"):
        fmtbench.open(root / "list.tsv")


def test_files_beside_the_images(root, tmp_path, cli):
    for key, text, charset in zip(KEYS, TEXTS, ["utf-8-sig", "utf-8", "utf-16"] * 2, strict=False):
        (root / key).with_suffix(".txt").write_text(text + "\n", charset, newline="\r\n")
    assert texts_of(fmtbench.open(root)) == [text.rstrip("\n") for text in TEXTS]
    assert [*fmtbench.open(root, columns="image:image").fields] == ["image"]
    (root / "d.txt").unlink()
    (root / "e.txt").write_text("狗", "gbk")
    assert len(fmtbench.ImageFolder(fmtbench.open(root, columns="image:image"))) == 5
    with pytest.raises(fmtbench.SourceError, match=r"d\.txt is missing"):
        fmtbench.open(root)
    result = fmtbench.convert(root, tmp_path / "out", formats="lmdb", on_error="skip")
    assert [key for key, _ in result.skipped] == ["d.jpg", "e.jpg"]
    assert "--charset" in result.skipped[1][1]
    assert not result.left_out
    assert cli("verify", tmp_path / "out", "--source", root).status == 0
    (root / "a.txt").write_text("changed")
    assert "a.jpg differs" in cli("verify", tmp_path / "out", "--source", root).out


def test_other_text_files_are_not_captions(root, tmp_path):
    (root / "a.txt").write_text("a note")
    result = fmtbench.convert(root, tmp_path / "out", formats="hdf5")
    assert result.left_out == {".txt file": 1}
    assert json.loads((tmp_path / "out/hdf5/fmtbench.json").read_text())["version"] == 3
    for key in KEYS:
        (root / key).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
    assert [*fmtbench.open(root, classes=["a"]).fields] == ["image", "boxes", "labels"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_hugging_faces_metadata(root, tmp_path, suffix):
    rows = [
        {"file_name": key, "caption": text, "author": f"no. {n}", "score": n / 2}
        for n, (key, text) in enumerate(zip(KEYS, TEXTS, strict=True))
    ]
    if suffix == "csv":
        write_csv(root / "metadata.csv", [rows[0], *(row.values() for row in rows)])
    else:
        write_jsonl(root / "metadata.jsonl", (row | {"objects": {"id": [1]}} for row in rows))
    save(root / "unnamed.jpg", picture(9))
    result = fmtbench.convert(root, tmp_path / "out", formats="zarr")
    dataset = fmtbench.open(tmp_path / "out/zarr")
    assert texts_of(dataset) == TEXTS
    assert texts_of(dataset, "score") == [0, 0.5, 1, 1.5, 2]
    assert texts_of(dataset, "author")[1] == "no. 1"
    assert result.left_out[f"image that metadata.{suffix} does not name"] == 1
    assert ("column 'objects'" in result.left_out) == (suffix == "jsonl")


def test_labels_that_some_lines_lack(root):
    write_jsonl(
        root / "metadata.jsonl", [{"file_name": "a.jpg", "label": 3}, {"file_name": "d.jpg"}]
    )
    with pytest.raises(fmtbench.SourceError, match="blank=-1"):
        fmtbench.open(root)
    assert fmtbench.open(root, columns="blank=-1").labels.tolist() == [3, -1]


def test_a_line_may_have_several_captions(root):
    texts = {"a.jpg": ["one", "猫"], "d.jpg": '["two"]', "e.jpg": None}
    write_jsonl(root / "metadata.jsonl", [{"file_name": k, "text": v} for k, v in texts.items()])
    assert [sample["text"] for sample in fmtbench.open(root)] == [["one", "猫"], ['["two"]'], []]


def test_metadata_beside_splits_and_class_folders(tmp_path):
    keys = ["train/cat/1.jpg", "train/dog/2.jpg", "test/cat/3.jpg", "test/dog/4.jpg"]
    for key in keys:
        save(tmp_path / "in" / key, picture(0))
    write_jsonl(tmp_path / "in/metadata.jsonl", ({"file_name": key, "text": key} for key in keys))
    fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="hdf5", keep_order=True)
    test = fmtbench.open(tmp_path / "out/test/hdf5")
    assert [(s["text"], test.classes[s["label"]]) for s in test] == [
        (keys[2], "cat"),
        (keys[3], "dog"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "d.jpg", "text": "cut', "not valid JSON"),
        ('{"file_name": "d.jpg", "text": "\\ud800"}', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('["d.jpg"]', "not an object"),
        ('{"text": "no image"}', "image is missing"),
        ('{"file_name": "d.jpg", "score": "n/a"}', "'n/a' is not a number"),
    ],
    ids=range(6),
)
def test_a_bad_line_of_json_is_named(root, line, message):
    (root / "metadata.jsonl").write_text(f'{{"file_name": "a.jpg", "score": 1}}\n\n{line}\n')
    with pytest.raises(fmtbench.SourceError, match=f"metadata.jsonl, line 3: .*{message}"):
        fmtbench.open(root)


@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize("reader", ["direct", "library"])
def test_text_in_other_tools_datasets(tmp_path, reader):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as tar:
        for number, text in enumerate(TEXTS):
            more = {"json": {"caption": "second", "title": text}}
            tar.write({"__key__": f"{number}", "png": picture(number), "txt": text} | more)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["images"], file["captions"] = np.zeros((5, 4, 4, 3), np.uint8), TEXTS
    for _ in range(2):  # The second time from the index.
        for name in ("a.tar", "b.h5"):
            assert [s["text"] for s in fmtbench.open(tmp_path / name, reader)] == TEXTS
    titled = fmtbench.open(tmp_path / "a.tar", reader, fields="title=json/title")
    assert [sample["title"] for sample in titled] == TEXTS
    fmtbench.convert(tmp_path / "a.tar", tmp_path / "out", formats="webdataset", keep_order=True)
    shard = str(tmp_path / "out/webdataset/shard-00000.tar")
    assert [s["txt"] for s in webdataset.WebDataset(shard, shardshuffle=False).decode()] == TEXTS


@pytest.fixture
def captioned(root, tmp_path):
    path = write_csv(root / "list.csv", [("file", "text"), *zip(KEYS, TEXTS, strict=True)])
    fmtbench.convert(path, tmp_path / "out", formats="hdf5", keep_order=True)
    return fmtbench.open(tmp_path / "out/hdf5")


@pytest.mark.parametrize("cache", ["encoded", "decoded"])
def test_each_batch_has_its_own_texts_under_reuse_and_ranks(captioned, cache):
    seen = []
    for rank in range(2):
        for batch in fmtbench.Loader(
            captioned,
            2,
            transform=[RandomResizedCrop(8), RandomHorizontalFlip()],
            reuse=fmtbench.Reuse(2, cache=cache),
            cache=fmtbench.Cache(),
            rank=rank,
            world_size=2,
            uneven="exact",
            workers=rank,
        ):
            assert batch["text"] == [TEXTS[index] for index in batch["index"]]
            seen += batch["index"].tolist()
    assert sorted(seen) == sorted([*range(5)] * 2)


def test_tokens_made_in_a_transform_are_batched(captioned):
    def tokenise(sample, rng):
        return sample | {"text": torch.tensor([*sample["text"].encode()[:4]], dtype=torch.int64)}

    settings = {"shuffle": False, "workers": 0, "transform": tokenise}
    [batch] = fmtbench.Loader(captioned, collate=fmtbench.Pad(), **settings)
    assert batch["text"][3:].tolist() == [[0, 0, 0, 0], [48, 48, 55, 0]]
    [batch] = fmtbench.Loader(fmtbench.subset(captioned, [0, 1]), **settings)
    assert batch["text"].shape == (2, 4)


def test_damaged_text_is_named(captioned):
    shard = captioned.path / "shard-00000.h5"
    shard.write_bytes(shard.read_bytes().replace(b"a cat", b"\xff cat"))
    with pytest.raises(fmtbench.DatasetError, match=r"the text of 'a\.jpg' does not decode"):
        captioned[0]
