import itertools
import re
import tracemalloc
from unicodedata import normalize

import numpy as np
import pytest
import torch
from helpers import picture, pillow_pixels, save
from hypothesis import given
from hypothesis import strategies as st

import fmtbench
from fmtbench.sources.files.lines import MAX_LINE

KEYS = ["a.jpg", "sub dir/b 2.png", "狗.jpg"]
CAFFE = "a.jpg 0 1.5 2\nsub dir/b 2.png 1 1700.25 -4\n狗.jpg 2 0.125 6\n"
CSV = "path,label,x,y\na.jpg,0,1.5,2\nsub dir/b 2.png,1,1700.25,-4\n狗.jpg,2,0.125,6\n"
SAME = {
    "caffe": CAFFE.encode(),
    "csv": CSV.encode(),
    "tsv": CSV.replace(",", "\t").encode(),
    "no header": CSV.partition("\n")[2].encode(),
    "mark": CSV.encode("utf-8-sig"),
    "crlf": CAFFE.replace("\n", "\r\n").encode(),
    "cr": CSV.replace("\n", "\r").encode(),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CAFFE.encode("utf-16-be"),
    "decimal commas": CSV.replace(",", ";").replace("1.5", "1,5").replace("0.", "0,").encode(),
    "blank lines": ("\n\n" + CSV.replace("\n", "\n \n,,,\n")).encode(),
    "title": ("My photos, 2024\nexported\n\n" + CSV).encode(),
    "title like a heading": ("Photos, 2024\n" + CSV.partition("\n")[2]).encode(),
    "padded title": ("My photos,,,\n" + CSV).encode(),
    "count above": ("3\n" + CAFFE).encode(),
    "comments": ("# path label x y\n" + CAFFE + "# old.jpg 5 5 5\n").encode(),
    "backslashes": CAFFE.replace("/", "\\").encode(),
    "leading slash": ("/" + CAFFE).encode(),
    "quotes": CSV.replace("sub dir/b 2.png", '"sub dir/b 2.png"').replace(",", ", ").encode(),
    "quotes and spaces": CAFFE.replace("sub dir/b 2.png", '"sub dir/b 2.png"').encode(),
    "aligned": CAFFE.replace("g ", "g \t ").encode(),
    "trailing separator": CSV.replace("\n", ",\n").encode(),
    "pandas": "".join(
        f"{n - 1 if n else ''},{s}\n" for n, s in enumerate(CSV.splitlines())
    ).encode(),
    "comment under the header": CSV.replace("y\n", "y\n# file,x,y,class\n").encode(),
    "R": '"path" "label" "x" "y"\n"4" "a.jpg" 0 1.5 2\n"7" "sub dir/b 2.png" 1 1700.25 -4\n'
    '"9" "狗.jpg" 2 0.125 6\n'.encode(),
    "excel": ("sep=;\r\n" + CSV.replace(",", ";").replace("1700.25", "1.70025E+03")).encode(),
    "no-break spaces": CSV.replace(" ", "\xa0").encode(),
    "joined files": CSV.replace("\n狗", "\npath,label,x,y\n狗").encode(),
    "whole floats": CAFFE.replace("g 1 ", "g 1.0 ").encode(),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lists")
    for number, key in enumerate(KEYS):
        save(root / "images" / key, picture(number))
    save(root / "images" / "m.png", picture(9).convert("L"))
    return root / "images"


def listing(root, content, **options):
    path = root / "list.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return fmtbench.open(path, **options)


def assert_clean(dataset):
    assert dataset.keys == KEYS
    assert [(f.name, f.dtype) for f in dataset.fields.values()][1:] == [
        ("label", "int64"),
        ("values", "float32"),
    ]
    assert [sample["label"] for sample in dataset] == [0, 1, 2]
    assert [sample["values"].tolist() for sample in dataset] == [
        [1.5, 2],
        [1700.25, -4],
        [0.125, 6],
    ]


@pytest.mark.parametrize("name", SAME)
def test_reads_like_the_clean_file(root, name):
    assert_clean(listing(root, SAME[name]))


def test_another_character_set_must_be_named(root):
    with pytest.raises(fmtbench.SourceError, match=r"line 3.*--charset"):
        listing(root, CAFFE.encode("gbk"))
    assert_clean(listing(root, CAFFE.encode("gbk"), charset="gbk"))
    with pytest.raises(fmtbench.UsageError, match="character set"):
        listing(root, CAFFE, charset="klingon")


def test_the_root(root, tmp_path):
    (tmp_path / "list.txt").write_text(CAFFE)
    with pytest.raises(fmtbench.SourceError, match=r"line 1: there is no 'a\.jpg'.*--root"):
        fmtbench.open(tmp_path / "list.txt")
    assert_clean(fmtbench.open(tmp_path / "list.txt", root=root))
    (root.parent / "above.txt").write_text(CAFFE)
    assert_clean(fmtbench.open(root.parent / "above.txt"))


@pytest.mark.parametrize(
    "content",
    [
        "a.jpg golden retriever\n狗.jpg cat\n",
        "golden retriever a.jpg\ncat 狗.jpg\n",
        "golden retriever,a.jpg\n# dog,m.png\ncat,狗.jpg\n",
        '"a.jpg" "golden retriever"\n#m.png dog\n"狗.jpg" "cat"\n',
        'path,note,label\na.jpg,"two\n\nlines",golden retriever\n狗.jpg,,cat\n',
        "path,class_name,class_id\na.jpg,golden retriever,7\n狗.jpg,cat,3\n",
        "图片,类别\na.jpg,golden retriever\n狗.jpg,cat\n",
        "id,Class,File,note\n7,golden retriever,a.jpg,sharp\n8,cat,狗.jpg,\n",
    ],
)
def test_string_labels(root, content):
    dataset = listing(root, content)
    assert (dataset.classes, list(dataset.fields)) == (
        ["cat", "golden retriever"],
        ["image", "label"],
    )
    assert [sample["label"] for sample in dataset] == [1, 0]


def test_columns_and_numbers_that_are_never_rescaled(root, tmp_path):
    (root / "list.txt").write_text("a.jpg 9007199254740993 10 20 30 40 x\n")
    spec = "label:int64,box:float32:4,note:skip"
    fmtbench.convert(root / "list.txt", tmp_path, formats="webdataset", columns=spec, size=8)
    sample = fmtbench.open(tmp_path / "webdataset", "library")[0]
    assert (sample["label"], sample["box"].tolist()) == (9007199254740993, [10, 20, 30, 40])
    chosen = listing(root, CSV, columns="y:int8,label:uint8")
    assert [(f.name, f.dtype) for f in chosen.fields.values()][1:] == [
        ("y", "int8"),
        ("label", "uint8"),
    ]
    assert chosen[1]["y"] == -4


def test_several_image_columns(root, tmp_path):
    listing(root, "a.jpg sub dir/b 2.png 1\n狗.jpg a.jpg 0\n")
    result = fmtbench.convert(root / "list.txt", tmp_path, keep_order=True)
    for path in result.datasets.values():
        for reader in ("direct", "library"):
            pair = fmtbench.open(path, reader)[0]
            assert torch.equal(pair["image"], pillow_pixels(root / KEYS[0]))
            assert torch.equal(pair["image2"], pillow_pixels(root / KEYS[1]))
    for content, columns in (
        ("image,mask\na.jpg,m.png\n", None),
        ("mask,image\nm.png,a.jpg\n", None),
        ("a.jpg m.png\n", "mask:mask"),
    ):
        assert listing(root, content, columns=columns)[0]["mask"].shape == (24, 32)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("a.jpg 1 2\n\na.jpg 1\n", None, "line 3: it has 2 columns, and line 1 has 3"),
        ("a.jpg 1\na.jpg 2\na.jpg n/a\n", None, "line 3: 'n/a' is not a number"),
        ("a.jpg,1,2\na.jpg,,2\n", None, "line 2: a value is missing"),
        ("path,label,x\na.jpg,,2\n", None, "line 2: its label is missing"),
        (f"```csv\n{CSV}```\n", None, "line 1: it is Markdown"),
        ("| path | label |\n|---|--:|\n| a.jpg | 1 |\n", None, "line 2: it is Markdown"),
        ("a.jpg;1;2,5\na.jpg;1;1.234\n", None, "line 2: in '1.234'.*decimals or thousands"),
        ("a.jpg\t1\t1,234\n", None, "line 1: in '1,234'"),
        ("a.jpg;1;2,5\na.jpg;1;2.5\n", None, "line 2: .*different decimal marks"),
        ("a.jpg 1 2 cat\n", None, "line 1: the label could be '1' or 'cat'"),
        ("a.jpg,cat\na.jpg,Cat\n", None, "line 2: is 'Cat' the same class as 'cat'"),
        ("a.jpx,1\na.jpg,2\n", None, "line 1: it looks like a sample"),
        ("a.jpg,1\nTotal,1\n", None, "line 2: 'Total' is not a file"),
        ("a.jpg,1 5 9\n", None, "line 1: '1 5 9' is not a number"),
        ("a.jpg 300\n", "label:uint8", "line 1: 300 does not fit uint8"),
        ("a.jpg 1.5\n", "label:int64", "line 1: 1.5 does not fit int64"),
        ("a.jpg 1 2 3\n", "label:int64,box:float32:4", "line 1: it has 3 values.*describes 5"),
        ("a.jpg 1\n", "label", "NAME:TYPE"),
        ("a.jpg 1\n", "../x:int64", "cannot name a field"),
        ("path,label\n", None, "names no images"),
        ("a.jpg 1\n" + "x" * (MAX_LINE + 5), None, "line 2: it is over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_is_named_with_its_line(root, content, columns, message):
    with pytest.raises(fmtbench.Error, match=message):
        listing(root, content, columns=columns)


@pytest.mark.parametrize(
    "first",
    [
        "a.jgp,cat",
        "a,cat",
        "a jpg,cat",
        "a,jpg,cat",
        "a.jpg;cat",
        "zz.jgp,cat",
        "a.jgp,text",
        "x,dog",
    ],
)
@pytest.mark.parametrize("header", ["", "path,label\n"])
def test_a_slip_in_the_first_row_is_no_header(root, header, first):
    with pytest.raises(fmtbench.SourceError, match=f"line {1 + bool(header)}: it looks like a"):
        listing(root, f"{header}{first}\n狗.jpg,dog\nm.png,dog\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,w,label\nfile,px,int\na.jpg,640,1\n", "line 1: this or line 2 could be the header"),
        (
            "bild,breite,art\nText1,px,n\na.jpg,640,1\n",
            "line 1: this or line 2 could be the header",
        ),
        ("path,label\na.jpg,640,1\n", "line 2: it has 3 columns, and the header has 2"),
        ("a.jpg cat # blurry\nm.png cat\n", "line 1: does 'cat # blurry' hold a comment"),
        ("a.jpg,cat\nm.png,cat#blurry\n", "line 2: does 'cat#blurry' hold a comment"),
        ("cat,a.jpg\n//dog,m.png\n", "line 2: does '//dog' hold a comment"),
        ("cat,a.jpg\n#dog,m.png\n", "line 2: it could be a comment or a sample"),
        ('"path","label"\n"a.jpg","cat"\n"m.png",NA\n', "line 3: is 'NA' a missing label"),
    ],
)
def test_a_line_that_may_be_no_sample_is_named(root, content, message):
    with pytest.raises(fmtbench.SourceError, match=message):
        listing(root, content)


@pytest.mark.parametrize(
    "content",
    [
        "0,a.jpg,5\n1,m.png,6\n",
        "17,a.jpg,5\n3,m.png,6\n",
        '"1" "a.jpg" 5\n"2" "m.png" 6\n',
        "0\t5.000000\ta.jpg\n1\t6.000000\tm.png\n",
        ",0,1\n0,a.jpg,5\n1,m.png,6\n",
        "X,path,y\n1,a.jpg,5\n2,m.png,6\n",
        "path,category,class\na.jpg,1,5\nm.png,2,6\n",
        "path,label,label\na.jpg,1,5\nm.png,2,6\n",
        "path,label_name,label\na.jpg,x,5\nm.png,x,6\n",
        "path,width,height,digit\na.jpg,640,480,5\nm.png,640,480,6\n",
    ],
)
def test_two_likely_labels_are_refused_with_an_option_for_each(root, content):
    with pytest.raises(fmtbench.SourceError, match="the label could be") as refusal:
        listing(root, content)
    options = re.findall(r"--columns (label=\w+:\w+)", str(refusal.value))
    labels = [listing(root, content, columns=option).labels.tolist() for option in options]
    assert labels[:2].count([5, 6]) == 1


def test_a_header_says_whether_words_make_one_cell(root):
    assert listing(root, "path label split\na.jpg cat train\n").classes == ["cat"]
    assert listing(root, "path label\na.jpg cat\nm.png big dog\n").classes == ["big dog", "cat"]


def test_a_label_that_is_probably_none_is_noted(root):
    numbered = "1 a.jpg\n2 m.png\n3 狗.jpg\n"
    assert "label:skip" in listing(root, numbered).notes[0]
    assert [*listing(root, numbered, columns="label:skip").fields] == ["image"]


def test_whole_numbers_are_classes_and_other_columns_keep_their_names(root):
    for names in itertools.permutations(["label", "fold", "age"]):
        cells = {"label": (2, 0), "fold": (0, 1), "age": (31.5, 7)}
        rows = (
            [key, *(str(cells[name][row]) for name in names)] for row, key in enumerate(KEYS[:2])
        )
        dataset = listing(root, "\n".join(map(",".join, [["path", *names], *rows])))
        assert dataset.classes == ["0", "1", "2"]
        assert {name: (*(s[name] for s in dataset),) for name in names} == cells
        assert dataset.table.columns["fold"].tolist() == [0, 1]
    skipping = listing(root, "path,label,name,age\na.jpg,1,Ann,3\n", columns="name:skip")
    assert [*skipping.fields][1:] == [*skipping.table.columns] == ["label", "age"]


def test_blank_cells_stand_for_what_the_user_says(root):
    table = "path,Edema,No Finding,Fracture\na.jpg,1.0,NA,\nm.png,,0.0,\n"
    with pytest.raises(fmtbench.SourceError, match=r"line 3: a value is missing.*blank=nan"):
        listing(root, table, columns="label=edema:int64")
    for blank in (np.nan, -1):
        expected = [[1, blank, blank], [blank, 0, blank]]
        whole = listing(root, table, columns=f"found=edema:float32:3,blank={blank}")
        np.testing.assert_equal([sample["found"].tolist() for sample in whole], expected)


def test_ids_are_found_where_only_one_file_fits(tmp_path):
    for name in ("00003.png", "7.jpg", "0.png", "1.png"):
        save(tmp_path / "train/train" / name, picture(0))
    for content in ("id,label\n00003,1\n7,0\n", ",id_code,y\n0,00003,1\n1,7,0\n", "00003 1\n7 0\n"):
        dataset = listing(tmp_path, content if "," in content else content + "0 1\n")
        assert dataset.keys[:2] == ["train/train/00003.png", "train/train/7.jpg"]
        assert dataset.labels[:2].tolist() == [1, 0]
    with pytest.raises(fmtbench.SourceError, match="column 1 or column 2 could name the images"):
        listing(tmp_path, "00003,1\n7,0\n")
    with pytest.raises(fmtbench.SourceError, match="line 3: '9' is not a file"):
        listing(tmp_path, "id,label\n7,cat\n9,dog\n")
    save(tmp_path / "test/7.png", picture(0))
    with pytest.raises(fmtbench.SourceError, match=r"line 2: '7' could be test/7\.png or train/"):
        listing(tmp_path, "id,label\n7,cat\n")
    dataset = fmtbench.open(tmp_path / "list.txt", root=tmp_path / "train")
    assert dataset.keys == ["train/7.jpg"]


def test_accents_are_alike_however_they_are_composed(tmp_path):
    save(tmp_path / normalize("NFD", "é.png"), picture(0))
    dataset = listing(tmp_path, f"é.png,thé\né.png,{normalize('NFD', 'thé')}\n")
    assert (dataset.classes, [sample["label"] for sample in dataset]) == (["thé"], [0, 0])


@pytest.mark.parametrize("line", ["{} a.jpg\n", "a.jpg {}\n", 'a.jpg,"{}"\n'])
def test_a_long_line_takes_memory_in_proportion(root, line):
    listing(root, CSV)
    tracemalloc.start()
    try:
        assert len(listing(root, line.format("seventh " * 5000)).classes[0]) > 39_990
        assert tracemalloc.get_traced_memory()[1] < 200 * 40_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg 1\nm.png 2\n" + bytes(300), "line 3: it has a NUL"),
        (b"a.jpg caf\xe9\n", "line 1: it is not utf-8 text"),
        (np.random.default_rng(0).bytes(600), "is not (utf-8 )?text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + b"\0\0\0\0>\0\3\0" * 9, "Excel.*as CSV"),
    ],
    ids=range(4),
)
def test_only_what_is_not_text_is_called_so(root, content, message):
    with pytest.raises(fmtbench.SourceError, match=message):
        listing(root, content)


@given(st.lists(st.sampled_from([*" ,;\t\n\"'#.-e19x\\", "a.jpg", "label", "m.png", "nan"])))
def test_any_text_reads_or_gives_our_error(root, pieces):
    try:
        dataset = listing(root, "".join(pieces))
    except fmtbench.Error as error:
        assert str(root) in str(error) or "--columns" in str(error)
    else:
        assert len(dataset) > 0
