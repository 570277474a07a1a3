import pytest
import torch
from helpers import picture, pillow_pixels, save
from hypothesis import given
from hypothesis import strategies as st

import fmtbench
from fmtbench.sources.lines import MAX_LINE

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
        ("path,label,x\na.jpg,,2\n", None, "line 2: a value is missing"),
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


@given(st.lists(st.sampled_from([*" ,;\t\n\"'#.-e19x\\", "a.jpg", "label", "m.png", "nan"])))
def test_any_text_reads_or_gives_our_error(root, pieces):
    try:
        dataset = listing(root, "".join(pieces))
    except fmtbench.Error as error:
        assert str(root) in str(error) or "--columns" in str(error)
    else:
        assert len(dataset) > 0
