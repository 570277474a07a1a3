import os
import shutil

import numpy as np
import pytest
import torch
from helpers import make_photos, picture, pillow_pixels, save
from PIL import Image

import fmtbench
from fmtbench.formats import FORMATS, READERS


def by_key(dataset):
    return dict(zip(dataset.keys, dataset, strict=True))


def named_labels(dataset):
    return {key: dataset.classes[sample["label"]] for key, sample in by_key(dataset).items()}


def tree(root, *names):
    for number, name in enumerate(names):
        save(root / name, picture(number), format="PNG")
    return root


def every_copy(out):
    return [fmtbench.open(out / name, reader) for name in FORMATS for reader in READERS]


def test_an_untidy_folder(cli, tmp_path):
    wanted = {
        "猫/a.b c.JPG": "猫",
        "猫/deep/er/x.jpeg": "猫",
        "Dog v1.2/no extension": "Dog v1.2",
        "Dog v1.2/line\nbreak.png": "Dog v1.2",
        os.fsdecode(b"Dog v1.2/latin \xe9.png"): "Dog v1.2",
    }
    litter = [
        "猫/._a.jpg",
        "__MACOSX/猫/a.jpg",
        "猫/.ipynb_checkpoints/a.png",
        ".DS_Store",
        "猫/Thumbs.db",
    ]
    root = tree(tmp_path / "in", *wanted, *litter, "cover.png")
    (root / "猫" / "notes.txt").write_text("not an image")
    (root / "猫" / "loop").symlink_to(root)
    (root / "猫" / "dangling").symlink_to("nowhere")
    (root / "linked").symlink_to(tree(tmp_path / "elsewhere", "z.png"))
    (root / "Empty").mkdir()
    os.mkfifo(root / "猫" / "pipe.jpg")

    result = cli("convert", root, tmp_path / "out")

    for dataset in [*every_copy(tmp_path / "out"), fmtbench.open(root)]:
        assert dataset.classes == ["Dog v1.2", "Empty", "linked", "猫"]
        assert named_labels(dataset) == wanted | {"linked/z.png": "linked"}
    left_out = result.out.partition("Left out: ")[2].rstrip(".\n").split(", ")
    reasons = (
        ".jpg file",
        ".txt file",
        "broken link",
        "image outside the class folders",
        "link loop",
    )
    assert sorted(left_out) == [f"{reason} (1)" for reason in reasons]


def test_splits_share_one_class_mapping(cli, tmp_path):
    names = ("train/a/1.png", "train/b/2.png", "train/c/3.png", "val/c/4.png", "test/5.png")
    root = tree(tmp_path / "in", *names)
    result = fmtbench.convert(root, tmp_path / "out", formats="lmdb")
    assert sorted(result.datasets) == ["test/lmdb", "train/lmdb", "val/lmdb"]
    val = fmtbench.open(tmp_path / "out/val/lmdb")
    assert (val.classes, val[0]["label"], val.keys) == (["a", "b", "c"], 2, ["c/4.png"])
    assert list(fmtbench.open(tmp_path / "out/test/lmdb").fields) == ["image"]
    assert cli("verify", tmp_path / "out", "--source", root).out.count(": ok") == 3
    with pytest.raises(fmtbench.SourceError, match="holds the splits test, train, val"):
        fmtbench.open(root)


def test_a_class_of_trains_is_no_split(tmp_path):
    root = tree(tmp_path, "bus/1.png", "train/2.png")
    assert fmtbench.open(root).classes == ["bus", "train"]
    tree(root, "test/3.png")
    with pytest.raises(fmtbench.SourceError, match="look like splits, beside 'bus'"):
        fmtbench.open(root)
    assert len(fmtbench.open(root, classes=["bus", "test", "train"])) == 3


def test_classes_fix_the_numbers(photos, converted, tmp_path):
    val = tree(tmp_path / "val", "cat/1.png")
    (tmp_path / "names.txt").write_bytes("ant\r\nbee\r\n\r\ncat\r\n".encode("utf-16"))
    (tmp_path / "names.json").write_text('["ant", "bee", "cat"]')
    for classes in (*tmp_path.glob("names.*"), converted("raw"), converted("raw") / "zarr", photos):
        assert fmtbench.open(val, classes=classes)[0]["label"] == 2
    with pytest.raises(fmtbench.SourceError, match="has the class 'cat'"):
        fmtbench.open(val, classes=["ant", "dog"])
    with pytest.raises(fmtbench.SourceError, match="2 times"):
        fmtbench.open(val, classes=["cat", "cat"])


def test_several_sources_merge_their_classes_by_name(cli, tmp_path):
    first = tree(tmp_path / "2023", "cat/1.png", "dog/1.png")
    tree(tmp_path / "2024", "1.png", "2.png")
    (tmp_path / "2024" / "list.csv").write_text("path,label\n1.png,dog\n2.png,ant\n")
    assert cli("convert", first, tmp_path / "2024" / "list.csv", tmp_path / "out").status == 0
    dataset = fmtbench.open(tmp_path / "out" / "hdf5")
    assert dataset.classes == ["ant", "cat", "dog"]
    assert named_labels(dataset) == {
        "2023/cat/1.png": "cat",
        "2023/dog/1.png": "dog",
        "2024/1.png": "dog",
        "2024/2.png": "ant",
    }
    with pytest.raises(fmtbench.SourceError, match="same fields"):
        fmtbench.convert([first, tree(tmp_path / "2025", "1.png")], tmp_path / "other")


@pytest.mark.parametrize("names", [("a/1.png", "b/2.png"), ("1.png", "2.png")])
@pytest.mark.parametrize("out", ["out", "."])
def test_an_output_inside_the_source_is_not_input(tmp_path, names, out):
    root = tree(tmp_path, *names)
    (root / out).mkdir(exist_ok=True)
    before = [name[0] for name in names if "/" in name]
    for _ in range(2):
        result = fmtbench.convert(root, root / out, overwrite=True)
        assert (result.count, result.classes) == (2, before)
    assert (fmtbench.open(root).keys, fmtbench.open(root).classes) == (list(names), before)


@pytest.fixture
def segmentation(tmp_path):
    ids = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), (24, 32))
    mask = Image.fromarray(ids)
    mask.putpalette(np.random.default_rng(1).bytes(768))
    for name in ("1", "2"):
        save(tmp_path / "images" / f"{name}.jpg", picture(int(name)))
        save(tmp_path / "masks" / f"{name}.png", mask)
    return torch.from_numpy(ids)


@pytest.mark.parametrize("encoding", ["raw", "original", "jpeg", "png"])
@pytest.mark.parametrize("size", [None, (8, 32)])
def test_palette_ids_survive(segmentation, tmp_path, encoding, size):
    settings = {"masks": tmp_path / "masks", "encoding": encoding, "size": size}
    fmtbench.convert(tmp_path / "images", tmp_path / "out", **settings)
    for dataset in every_copy(tmp_path / "out"):
        assert torch.equal(dataset[0]["mask"], segmentation[1::3] if size else segmentation)


def test_masks_that_do_not_pair(segmentation, tmp_path):
    def convert(**settings):
        return fmtbench.convert(
            tmp_path / "images", tmp_path / "out", masks=tmp_path / "masks", **settings
        )

    shutil.copy(tmp_path / "masks/1.png", tmp_path / "masks/1_mask.png")
    with pytest.raises(fmtbench.SourceError, match=r"could be 1\.png or 1_mask\.png"):
        convert()
    (tmp_path / "masks/1.png").unlink()
    for wrong, message in (
        (Image.new("L", (24, 32)), "is 32x24, and its image"),
        (picture(0), "not colours"),
    ):
        save(tmp_path / "masks/2.png", wrong)
        with pytest.raises(fmtbench.SourceError, match=rf"masks/2\.png.*{message}"):
            convert(size=8)
    (tmp_path / "masks/2.png").unlink()
    with pytest.raises(fmtbench.SourceError, match=r"masks/2\.png: No such file"):
        convert()
    assert [key for key, _ in convert(on_error="skip").skipped] == ["2.jpg"]


@pytest.mark.parametrize("odd_shape", [(3, 24, 24, 24), (3, 5, 24, 24)])
def test_volumes(tmp_path, odd_shape):
    rng = np.random.default_rng(0)
    volumes = {f"{'ab'[n % 2]}/{n}.npy": rng.random((3, 24, 24, 24), np.float32) for n in range(4)}
    volumes["a/odd.npy"] = np.asfortranarray(rng.random(odd_shape, np.float32)).astype(">f4")
    for key, volume in volumes.items():
        (tmp_path / "in" / key).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "in" / key, volume)
    fmtbench.convert(tmp_path / "in", tmp_path / "out")
    for dataset in [*every_copy(tmp_path / "out"), fmtbench.open(tmp_path / "in")]:
        assert dataset.fields["image"].shape == (odd_shape if odd_shape[1] == 24 else None)
        for key, sample in by_key(dataset).items():
            assert sample["image"].dtype == torch.float32
            assert np.array_equal(sample["image"], volumes[key])


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    np.save(tmp_path / "b.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(fmtbench.SourceError, match=r"b\.npy: it holds object"):
        fmtbench.convert(tmp_path, tmp_path / "out")


def test_one_odd_size_that_the_first_look_missed(tmp_path, monkeypatch):
    monkeypatch.setattr("fmtbench.sources.samples.fields.PEEKED", 2)
    root = make_photos(tmp_path / "in", 12)
    save(root / "bee" / "odd.png", picture(0, 5, 7))
    fmtbench.convert(root, tmp_path / "out", encoding="raw", shards=4)
    for dataset in every_copy(tmp_path / "out"):
        for key, sample in by_key(dataset).items():
            assert torch.equal(sample["image"], pillow_pixels(root / key))
    with pytest.raises(fmtbench.UsageError, match="size="):
        list(fmtbench.Loader(fmtbench.open(root)))


def test_a_python_dataset(tmp_path):
    class Local:
        classes = ("even", "odd")

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {
                "image": torch.full((1, 4, 5), index, dtype=torch.uint8),
                "label": index % 2,
                "weight": index / 2,
                "valid": index > 3,
                "points": np.arange(index, dtype=np.int16),
                "embedding": torch.full((100,), index, dtype=torch.float16),
            }

    fmtbench.convert(Local(), tmp_path, shards=3)
    for dataset in every_copy(tmp_path):
        assert (len(dataset), dataset.classes) == (40, ["even", "odd"])
        for key, sample in by_key(dataset).items():
            for name, value in Local()[int(key)].items():
                assert np.array_equal(sample[name], value)
                assert np.asarray(sample[name]).dtype == np.asarray(value).dtype


def test_tuples_pillow_images_and_what_cannot_be_stored(tmp_path):
    pairs = [(picture(number).convert("L" if number else "RGB"), number) for number in range(3)]
    fmtbench.convert(pairs, tmp_path, formats="pickle", size=8, encoding="png", keep_order=True)
    assert [(*s["image"].shape, s["label"]) for s in fmtbench.open(tmp_path / "pickle")] == [
        (3, 8, 8, number) for number in range(3)
    ]
    with pytest.raises(fmtbench.SourceError, match=r"label of sample 0.*it is a str"):
        fmtbench.convert([(np.zeros(2), "cat")], tmp_path / "other")


def test_a_converted_dataset_converts_again(converted, tmp_path):
    fmtbench.convert(converted("png") / "lmdb", tmp_path, formats="zarr")
    before, after = fmtbench.open(converted("png") / "lmdb"), fmtbench.open(tmp_path / "zarr")
    torch.testing.assert_close(by_key(after), by_key(before), rtol=0, atol=0)
    assert after.classes == before.classes


def test_run_takes_a_list_with_masks(cli, segmentation, tmp_path):
    (tmp_path / "list.txt").write_text("1.jpg 0 1.5 2\n2.jpg 1 3 4\n")
    result = cli(
        *("run", tmp_path / "list.txt", "--masks", tmp_path / "masks", "--size", 8),
        *("--format", "hdf5", "--reuse", 1, "--storage", "ssd", "--repeats", 1),
        *("--out", tmp_path / "out"),
    )
    assert result.status == 0, result.out + result.err
    assert "--masks" in result.out or "masks=" in result.out


def test_splits_one_level_down_do_not_become_one_class(tmp_path):
    tree(tmp_path, "archive/train/a/1.png", "archive/val/a/2.png")
    with pytest.raises(fmtbench.SourceError, match="holds the splits train, val"):
        fmtbench.open(tmp_path)


def test_converting_again_keeps_encoded_bytes(converted, tmp_path):
    fmtbench.convert(converted("original") / "lmdb", tmp_path, formats="hdf5", keep_order=True)
    stored = [
        fmtbench.open(p).read(np.arange(61))
        for p in (converted("original") / "lmdb", tmp_path / "hdf5")
    ]
    assert stored[0]["image"].tolist() == stored[1]["image"].tolist()


def test_an_open_folder_checks_its_masks_too(segmentation, tmp_path):
    save(tmp_path / "masks/2.png", Image.new("L", (24, 32)))
    with pytest.raises(fmtbench.SourceError, match="is 32x24, and its image"):
        list(fmtbench.open(tmp_path / "images", masks=tmp_path / "masks", size=8))


@pytest.mark.parametrize("option", [{"size": 4}, {"encoding": "jpeg"}])
def test_options_for_images_are_not_ignored_for_arrays(tmp_path, option):
    with pytest.raises(fmtbench.UsageError, match="only arrays"):
        fmtbench.convert([torch.zeros(3, 8, 8)], tmp_path, **option)
