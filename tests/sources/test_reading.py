"""Nothing of a source is dropped in silence, and each guess about it is said."""

import json
import os
import tempfile
from pathlib import Path
from unicodedata import normalize

import h5py
import imagecodecs
import numpy as np
import pytest
from helpers import make_coco
from hypothesis import given, settings
from hypothesis import strategies as st
from others import PIXELS, png

import fmtbench
from fmtbench.sources.resolve import SourceOptions, tables_of

PNG = png(PIXELS[0])
XML = "<annotation><object><name>{}</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>2</xmax>"
XML += "<ymax>2</ymax></bndbox></object></annotation>"


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PNG if name.endswith((".png", ".JPEG")) else b"other")
    return root


FOLDERS = ["train", "val", "cat", "dog", "images", "JPEGImages", "labels"]
FILES = ["a.png", "b.png", "c.png", "a.txt", "b.txt", "d.npy", "e.npz", "f.heic", "README"]
PATHS = st.builds(
    lambda folders, name: "/".join([*folders, name]),
    st.lists(st.sampled_from(FOLDERS), max_size=3),
    st.sampled_from(FILES),
)
# Each gives its own files, and the one image that it names.
ANNOTATIONS = [
    ({}, "cat/z.png"),
    ({}, "train/cat/z.png"),
    ({"metadata.csv": "file_name,text\nz.png,a cat\n"}, "z.png"),
    ({"Annotations/z.xml": XML.format("cat"), "ImageSets/Main/val.txt": "z"}, "JPEGImages/z.png"),
    ({"data.yaml": "train: own\nnames: [cat]", "own/z.txt": "0 .5 .5 .1 .1"}, "own/z.png"),
    ({"z.json": '{"images": [{"id": 1, "file_name": "z.png"}], "annotations": []}'}, "z.png"),
]


@settings(max_examples=80)
@given(st.sets(PATHS, max_size=8), st.sampled_from(ANNOTATIONS))
def test_every_file_of_a_folder_is_delivered_or_counted(others, annotation):
    texts, image = annotation
    with tempfile.TemporaryDirectory() as root:
        tree(Path(root), image, *others, *texts)
        for name, text in texts.items():
            Path(root, name).write_text(text)
        try:
            tables = tables_of([root], SourceOptions()).values()
        except fmtbench.SourceError as error:
            assert root in str(error)
            return
        paths = {t.path(name, row) for t in tables for name in t.paths for row in range(len(t))}
        delivered = [path for path in paths if os.path.exists(path)]
    reasons = [pair for table in tables for pair in table.left_out.items()]
    counted = sum(count for reason, count in reasons if not reason.startswith("folder"))
    assert len(delivered) + counted == 1 + len(others)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tree(tmp_path_factory.mktemp("listed"), *(f"p{row}.png" for row in range(5)))


COLUMNS = {
    "label": lambda row: f"kind{'xyxzy'[row]}",
    "class": lambda row: str(row % 2),
    "id": lambda row: str(row + 20),
    "score": lambda row: f"{row}.25",
    "split": lambda row: "train",
    "caption": lambda row: f"words{row}",
}


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([*COLUMNS]), unique=True, max_size=4).flatmap(
        lambda names: st.permutations(["path", *names])
    ),
    st.sampled_from(",;\t| "),
    st.booleans(),
    st.lists(st.sampled_from(["whole"] * 6 + ["slip", "comment", "short"]), min_size=1, max_size=5),
    st.sampled_from([[], ["Exported on a Tuesday by one of our own small scripts"], ["# notes"]]),
)
def test_every_row_and_column_of_a_list_is_delivered_or_counted(
    images, names, mark, headed, rows, title
):
    def line(row, kind):
        path = f"p{row}.pgn" if kind == "slip" else f"p{row}.png"
        cells = [path if name == "path" else COLUMNS[name](row) for name in names]
        cells = [cell for cell in cells if kind != "short" or cell == path]
        quote = '"{}"'.format if mark == " " else str
        return "# " * (kind == "comment") + mark.join(map(quote, cells))

    lines = [*title, *[mark.join(names)] * headed, *map(line, range(5), rows)]
    (images / "list.txt").write_text("\n".join(lines))
    try:
        table = tables_of([images / "list.txt"], SourceOptions())[""]
    except fmtbench.SourceError as error:
        assert "list.txt" in str(error)
        return
    samples = [row for row, kind in enumerate(rows) if kind != "comment"]
    assert table.keys == [f"p{row}.png" for row in samples]
    columns = sum(count for reason, count in table.left_out.items() if reason.startswith("column"))
    header = any("whose header is line" in note for note in table.notes)
    assert len(table) + header + table.left_out.total() - columns == len(lines)
    if "whole" not in rows:
        return
    taken = len(table.paths) + len(table.texts) + sum(v[0].size for v in table.values.values())
    beside = {*table.columns} - {name for own in table.headings.values() for name in own}
    assert taken + columns + len(beside) == len(names)
    if headed and "label" in names:
        labels = [table.classes[label] for label in table.values["label"]]
        assert labels == [*map(COLUMNS["label"], samples)]


@pytest.mark.parametrize("command", ["convert", "inspect", "run"])
@pytest.mark.parametrize("foreign", [False, True])
def test_each_command_says_how_it_read_the_source(cli, tmp_path, command, foreign):
    source = tree(tmp_path, "a.png", "b.png") / "source"
    if foreign:
        with h5py.File(source, "w") as file:
            file["x"], file["y"] = np.zeros((2, 4, 4, 3), np.uint8), ["dog", "cat"]
        said = ["label from 'y'", "with label 1 ('dog')"]
    else:
        source.write_text("Pets\npath,by,class\na.png,Ann,dog\nb.png,Bo,cat\n")
        said = ["header is line 2", "label from column 'class'", "'a.png', with label 1 ('dog')"]
        said += ["Left out: title or comment line (1).", "in dataset.columns: column 'by'."]
    more = {"convert": [tmp_path / "out", "--format", "hdf5"], "run": ["--dry-run"]}
    out = " ".join(cli(command, source, *more.get(command, [])).out.split())
    said += ["0 cat 1 1 dog 1" if command == "inspect" else "Classes: 0 'cat', 1 'dog'."]
    assert [each for each in said if each not in out] == []
    # In time to stop a long conversion.
    assert command != "convert" or out.index(said[0]) < out.index("Converted")


def test_tiny_imagenet(tmp_path):
    train = [f"train/{n}/{file}" for n in ("n01", "n02") for file in ("images/0.JPEG", "boxes.txt")]
    val = ["val/images/val_0.JPEG", "val/images/val_1.JPEG", "val/images/val_2.JPEG"]
    root = tree(tmp_path / "in", *train, *val, "test/images/test_0.JPEG", "wnids.txt")
    rows = "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t52\t55\t57\t59\n"
    (root / "val/val_annotations.txt").write_text(rows)
    result = fmtbench.convert(root, tmp_path / "out", formats="hdf5", keep_order=True)
    assert result.left_out["image that val_annotations.txt does not name"] == 1
    for source in (tmp_path / "out/val/hdf5", root / "val"):
        dataset = fmtbench.open(source)
        assert (dataset.classes, dataset.labels.tolist()) == (["n01", "n02"], [1, 0])
        assert dataset.keys == ["images/val_0.JPEG", "images/val_1.JPEG"]
    assert fmtbench.open(tmp_path / "out/train/hdf5").labels.tolist() == [0, 1]
    assert [*fmtbench.open(tmp_path / "out/test/hdf5").fields] == ["image"]
    assert fmtbench.ImageFolder(root / "val").targets == [1, 0]


@pytest.mark.parametrize(
    "folders", [("JPEGImages", "Visualization"), ("images", "masks"), ("img", "SegmentationClass")]
)
def test_images_beside_what_was_made_from_them_are_not_classes(tmp_path, folders):
    tree(tmp_path, *(f"{folder}/1.png" for folder in folders))
    with pytest.raises(fmtbench.SourceError, match=f"Give .*/{folders[0]} as the source"):
        fmtbench.open(tmp_path)
    assert len(fmtbench.open(tmp_path, classes=folders)) == 2


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ("0000045/1.png 0000099/1.png", None),
        ("cat/1.png dog/1.png Visualization/1.png", "Taken as classes: 'Visualization'"),
        ("0/1.png 1/1.png 2/1.png 10/1.png", "'10' is class 2"),
        ("Cat/1.png cat/1.png", "differ only in case"),
        ("cat/1.png dog/1.png New/.DS_Store", "Empty folders have class numbers too: 'New'"),
        ("train/cat/1.png train/dog/1.png val/cats/1.png", "training lacks: 'cats'"),
        ("train/cat/1.png train/dog/1.png test/unknown/1.png", "'unknown' is not a class"),
        ("e\u0301te\u0301/1.png fall/1.png", "Accents are decomposed"),
        ("00/1.png 01/1.png", None),
        ("train/mask/1.png train/no_mask/1.png val/mask/1.png val/no_mask/1.png", None),
    ],
)
def test_a_numbering_that_is_probably_not_meant_is_noted(tmp_path, files, note):
    tables = tables_of([tree(tmp_path, *files.split())], SourceOptions()).values()
    notes = [each for table in tables for each in table.notes if "first sample" not in each]
    assert any(note in each for each in notes) if note else not notes


def test_composed_and_decomposed_accents_make_one_class(tmp_path):
    names = [normalize(form, "thé") for form in ("NFC", "NFD")]
    root = tree(tmp_path / "in", "a/1.png", *(f"{name}/1.png" for name in names))
    for classes in (None, root):
        assert fmtbench.open(root, classes=classes).labels.tolist() == [0, 1, 1]
    for number, name in enumerate(names):
        tree(tmp_path / "xml", f"{number}.png")
        (tmp_path / f"xml/{number}.xml").write_text(XML.format(name), "utf-8")
    assert fmtbench.open(tmp_path / "xml").classes == names[:1]


@pytest.mark.parametrize("mode", [0o000, 0o444])
@pytest.mark.parametrize("locked", ["train", "train/cat", "train/cat/deep"])
def test_an_unreadable_subfolder_is_named(photos, locked, mode):
    fmtbench.open(photos)  # So that nothing is left to import as another user.
    user = os.geteuid()
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = tree(Path(name), "train/cat/deep/1.png", "train/dog/1.png", "val/cat/1.png")
        root.chmod(0o755)
        (root / locked).chmod(mode)
        os.seteuid(user or 65534)  # root may read anything.
        try:
            with pytest.raises(fmtbench.Error, match=f"{root / locked}.*Permission denied"):
                fmtbench.open(root / "train")[0]
        finally:
            os.seteuid(user)
            (root / locked).chmod(0o755)


def test_a_file_that_is_no_image_is_not_called_damaged(tmp_path):
    dataset = fmtbench.open(make_coco(tmp_path, [[[1, 2, 3, 4]]]))
    Path(dataset.table.path("image", 0)).write_text("<html>404</html>")
    with pytest.raises(fmtbench.SourceError, match="not an image"):
        dataset[0]


def test_inspect_counts_no_class_for_a_label_of_minus_one(cli, tmp_path):
    class Samples(list):
        classes = ("cat", "dog")

    samples = Samples((np.zeros((4, 4, 3), np.uint8), label) for label in (1, -1))
    fmtbench.convert(samples, tmp_path, formats="hdf5")
    assert json.loads(cli("inspect", tmp_path / "hdf5", "--json").out)["class_counts"] == [0, 1]


def test_the_lost_bits_of_a_colour_png_are_counted(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(imagecodecs.png_encode(np.ones((4, 4, 3), np.uint16)))
    result = fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="hdf5", mode="rgb")
    assert result.recoloured == {"over 8 bits": 1}
