"""The format `folder`: its pictures, its files and its safety."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torchvision
from helpers import make_photos, photograph, picture, psnr, save, snapshot
from PIL import Image, ImageOps

import fmtbench
from fmtbench.conversion.folder import writing
from fmtbench.conversion.leases import STAGING
from fmtbench.conversion.staging import Staging


def copy_of(source, out, **options):
    options = {"size": 12, "fit": "shorter", "workers": 1} | options
    return fmtbench.convert(source, out, formats="folder", **options)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


def test_a_copy_has_the_same_paths_and_every_reader_opens_it(tmp_path):
    source = make_photos(tmp_path / "photos", 9)
    (source / "bear").mkdir()
    result = copy_of(source, tmp_path / "out", workers=2)
    copy = tmp_path / "out/folder"
    assert (result.datasets, result.copied) == ({"folder": copy}, {str(source): copy})
    assert result.count == 9 and listing(copy) == listing(source)
    assert sorted(os.listdir(tmp_path / "out")) == ["fmtbench-folder.json", "folder"]
    theirs, was = (torchvision.datasets.ImageFolder(p, allow_empty=True) for p in (copy, source))
    assert theirs.targets == was.targets == fmtbench.open(copy).labels.tolist()
    for (small, _), (large, _) in zip(theirs, was, strict=True):
        assert psnr(small, large.resize((16, 12), Image.Resampling.BILINEAR)) > 20
    (copy / "bear").rmdir()
    assert fmtbench.ImageFolder(copy)[0][0].size == (16, 12)


def test_small_images_are_left_alone_unless_the_size_is_exact(tmp_path):
    source = make_photos(tmp_path / "photos", 6)
    copy_of(source, tmp_path / "a", size=30)
    assert snapshot(tmp_path / "a/folder") == snapshot(source)
    for fit in ("stretch", "crop", "pad"):
        copy_of(source, tmp_path / fit, size="30x50", fit=fit)
        assert {Image.open(p).size for p in (tmp_path / fit).rglob("000*")} == {(50, 30)}


@pytest.mark.parametrize("encoding", [None, "jpeg"])
def test_pictures_keep_their_names_colour_types_and_depth(tmp_path, encoding):
    photo, source = photograph(0, 48, 64), tmp_path / "photos"
    deep = Image.fromarray(
        np.asarray(photo.convert("L")).astype(np.uint16) * 200 + np.arange(64, dtype=np.uint16)
    )
    hidden = photo.convert("RGBA")
    hidden.putalpha(0)
    images = {"rgb.png": photo, "l.png": photo.convert("L"), "rgba.png": hidden, "deep.png": deep}
    images |= {"cmyk.jpg": photo.convert("CMYK"), "f.tif": photo.convert("F"), "a.webp": photo}
    for name, image in (images | {"a.bmp": photo}).items():
        save(source / name, image)
    copy_of(source, tmp_path, size=24, encoding=encoding)
    for path in source.iterdir():
        was, now = Image.open(path), Image.open(tmp_path / "folder" / path.name)
        recoded = encoding and was.mode in ("L", "RGB")
        assert (now.mode, now.size, now.format) == (
            was.mode,
            (32, 24),
            "JPEG" if recoded else was.format,
        )
        assert np.allclose(np.mean(now, (0, 1)), np.mean(was, (0, 1)), rtol=0.03), path


@pytest.mark.parametrize("orientation", [3, 6])
def test_readers_see_the_orientation_that_they_saw(tmp_path, orientation):
    for name in ("a.jpg", "b.png"):
        save(tmp_path / "photos" / name, picture(1, 96, 128), exif=turned(orientation))
    copy_of(tmp_path / "photos", tmp_path, size=48, encoding="jpeg")
    for name in ("a.jpg", "b.png"):
        for read in (lambda image: image.convert("RGB"), ImageOps.exif_transpose):
            was, now = (read(Image.open(tmp_path / top / name)) for top in ("photos", "folder"))
            assert psnr(now, was.reduce(2)) > 28


def test_a_size_of_two_numbers_needs_to_know_which_way_is_up(tmp_path):
    save(tmp_path / "photos/a.jpg", picture(1), exif=turned(6))
    with pytest.raises(fmtbench.SourceError, match=r"a\.jpg has orientation 6"):
        copy_of(tmp_path / "photos", tmp_path, size="8x10", fit="stretch")
    for way, size in (("stored", (10, 8)), ("upright", (8, 10))):
        copy_of(tmp_path / "photos", tmp_path / way, size="8x10", fit="stretch", drawn_on=way)
        assert Image.open(tmp_path / way / "folder/a.jpg").size == size


def test_masks_keep_their_ids_wherever_they_lie(tmp_path):
    rng, source = np.random.default_rng(0), tmp_path / "set"
    noisy = rng.choice(np.uint8([0, 7, 255]), (48, 64))
    many = rng.permutation(192).astype(np.uint8).reshape(12, 16).repeat(8, 0).repeat(8, 1)
    palette = Image.fromarray(noisy, "P")
    palette.putpalette(rng.integers(0, 256, 768).tolist())
    masks = {"b/1.png": noisy, "b/2.png": many, "b/3.png": many.astype(np.uint16) * 300}
    masks |= {"b/4.png": np.dstack([many, many // 2, many]), "b/5.png": noisy > 0}
    for name, ids in masks.items():
        save(source / name, Image.fromarray(ids))
    save(source / "b/6.png", palette), save(source / "b/7.gif", palette, optimize=False)
    save(source / "with_mask/face.png", photograph(0, 48, 64))
    result = copy_of(source, tmp_path, size=24, encoding="jpeg")
    for path in (source / "b").iterdir():
        was, now = Image.open(path), Image.open(tmp_path / "folder/b" / path.name)
        assert (now.format, now.mode, now.getpalette()) == (was.format, was.mode, was.getpalette())
        assert np.array_equal(now, was.resize((32, 24), Image.Resampling.NEAREST))
    assert Image.open(tmp_path / "folder/with_mask/face.png").format == "JPEG"
    assert "never blended: 7 files" in result.notes[0]


def test_masks_that_are_named_lie_beside_their_images(tmp_path):
    save(tmp_path / "images/a.jpg", picture(0))
    mask = Image.open(save(tmp_path / "truth/a.jpg", photograph(1, 24, 32).convert("L")))
    result = copy_of(tmp_path / "images", tmp_path / "out", masks=tmp_path / "truth")
    images, masks = result.copied.values()
    assert listing(tmp_path / "out/folder") == ["images", "images/a.jpg", "truth", "truth/a.jpg"]
    assert np.array_equal(
        fmtbench.open(images, masks=masks)[0]["mask"], np.asarray(mask)[1::2, 1::2]
    )


def test_links_are_followed_once_and_the_copy_stands_alone(tmp_path):
    source = make_photos(tmp_path / "photos", 3)
    (source / "dog").symlink_to(make_photos(tmp_path / "elsewhere", 1) / "ant")
    (source / "a-cat").symlink_to(source / "cat")
    (source / "ant/up").symlink_to(tmp_path)
    (source / "bee/same.png").symlink_to("../ant/0000.png")
    (source / "gone").symlink_to("nowhere")
    os.mkfifo(source / "pipe")
    result = copy_of(source, source / "out")
    assert result.left_out == {"link loop": 1, "broken link": 1, "special file": 1}
    copy = shutil.move(source / "out/folder", tmp_path / "moved")
    shutil.rmtree(source), shutil.rmtree(tmp_path / "elsewhere")
    for name in ("dog/0000.png", "a-cat/0002.jpg", "cat/0002.jpg", "bee/same.png"):
        assert Image.open(copy / name).size == (16, 12)


def test_an_output_inside_the_source_is_not_copied(tmp_path):
    source = make_photos(tmp_path / "photos", 3)
    before = listing(source)
    for _ in range(2):
        copy_of(source, source, overwrite=True)
        assert listing(source / "folder") == before
    with pytest.raises(fmtbench.UsageError, match="holds the source itself"):
        copy_of(source / "folder", source, overwrite=True)


def test_what_cannot_be_resized_is_refused_by_name(tmp_path):
    source = make_photos(tmp_path / "photos", 3)
    np.save(source / "ant/0000.npy", np.zeros((24, 32)))
    save(source / "pages.tif", picture(0), save_all=True, append_images=[picture(1)])
    with pytest.raises(fmtbench.SourceError, match=r"0000\.npy true .* --as-is ant/0000\.npy"):
        copy_of(source, tmp_path / "out")
    with pytest.raises(fmtbench.SourceError, match=r"pages\.tif true"):
        copy_of(source, tmp_path / "out", as_is="*.npy", on_error="skip")
    assert not (tmp_path / "out").exists()
    copy_of(source, tmp_path / "out", as_is=["*.npy", "pages.tif"])
    for name in ("ant/0000.npy", "pages.tif"):
        assert (tmp_path / "out/folder" / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("listed", [False, True])
def test_an_unreadable_image_is_left_out_unless_a_list_counts_on_it(tmp_path, cli, listed):
    source = make_photos(tmp_path / "photos", 3)
    whole = save(source / "bee/0001.jpg", photograph(0, 240, 320)).read_bytes()
    (source / "bee/0001.jpg").write_bytes(whole[:3000])
    rows = "file,xmin,ymin,xmax,ymax\nbee/0001.jpg,{}\ncat/0002.jpg,{}\n"
    if listed:
        (source / "boxes.csv").write_text(rows.format("4,4,8,8", "4,4,8,8"))
    with pytest.raises(fmtbench.SourceError, match=r"0001\.jpg.*--on-error skip"):
        copy_of(source, tmp_path / "out")
    result = copy_of(source, tmp_path / "out", on_error="skip")
    assert result.count == 2 and "bee/0001.jpg" in result.skipped_list.read_text()
    assert (tmp_path / "out/folder/bee/0001.jpg").exists() == listed
    if listed:
        assert (tmp_path / "out/folder/boxes.csv").read_text() == rows.format("4,4,8,8", "2,2,4,4")
    assert cli("verify", tmp_path / "out", "--source", source).status == 0


def test_nothing_is_replaced_unasked_or_that_is_not_ours(tmp_path):
    source, copy = make_photos(tmp_path / "photos", 3), tmp_path / "folder"
    shutil.copytree(source, copy)
    with pytest.raises(fmtbench.DatasetError, match="did not make"):
        copy_of(source, tmp_path, overwrite=True)
    assert snapshot(copy) == snapshot(source)
    shutil.rmtree(copy)
    copy_of(source, tmp_path)
    with pytest.raises(fmtbench.DatasetError, match="Pass --overwrite"):
        copy_of(source, tmp_path)
    (copy / "ant/mine.txt").write_text("mine")
    with pytest.raises(fmtbench.DatasetError, match=r"'ant/mine\.txt', which fmtbench did not"):
        copy_of(source, tmp_path, overwrite=True)
    (copy / "ant/mine.txt").unlink()
    before = snapshot(copy)
    (source / "ant/bad.png").write_text("not an image")
    with pytest.raises(fmtbench.SourceError):
        copy_of(source, tmp_path, size=6, overwrite=True)
    assert snapshot(copy) == before


def interrupting(monkeypatch, owner, name, after):
    calls, real = [], getattr(owner, name)

    def wrapper(*arguments):
        calls.append(arguments)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.mark.parametrize("formats", ["folder", "hdf5,folder"])
def test_an_interrupted_copy_resumes_where_it_stopped(photos, tmp_path, monkeypatch, formats):
    options = {"formats": formats, "size": 12, "shards": 4, "workers": 1}
    fmtbench.convert(photos, tmp_path / "whole", **options)
    accepted = interrupting(monkeypatch, writing.CopyPlan, "accept", 2)
    with pytest.raises(KeyboardInterrupt):
        fmtbench.convert(photos, tmp_path / "out", **options)
    assert os.listdir(tmp_path / "out") == [STAGING]
    with pytest.raises(fmtbench.DatasetError, match="unfinished conversion"):
        fmtbench.convert(photos, tmp_path / "out", **options)
    with pytest.raises(fmtbench.DatasetError, match="resize"):
        fmtbench.convert(photos, tmp_path / "out", **options | {"size": 8}, resume=True)
    if formats != "folder":
        interrupting(monkeypatch, writing.Plan, "accept", 2)
        with pytest.raises(KeyboardInterrupt):
            fmtbench.convert(photos, tmp_path / "out", **options, resume=True)
    for _ in range(2):
        assert fmtbench.convert(photos, tmp_path / "out", **options, resume=True).count == 61
    assert [number for _, number, *_ in accepted] == [0, 1, 2, 2, 3]
    assert listing(tmp_path / "out") == listing(tmp_path / "whole")
    assert snapshot(tmp_path / "out/folder") == snapshot(tmp_path / "whole/folder")


def test_a_copy_that_was_killed_before_its_record_gets_it(tmp_path, monkeypatch, cli):
    source = make_photos(tmp_path / "photos", 3)
    copy_of(source, tmp_path / "out")
    save(source / "ant/new.png", picture(9))
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "_record_copy", lambda self: None)
        patch.setattr(Staging, "clear", lambda self: None)
        copy_of(source, tmp_path / "out", overwrite=True)
    assert cli("verify", tmp_path / "out").status == 1
    copy_of(source, tmp_path / "out", resume=True)
    assert cli("verify", tmp_path / "out", "--source", source).status == 0


def test_a_second_writer_is_turned_away(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("fmtbench.conversion.leases.PULSE_SECONDS", 0.02)
    errors = []

    def progress(done, total):
        if not errors:
            with pytest.raises(fmtbench.DatasetError, match="Another conversion") as caught:
                copy_of(photos, tmp_path, size=6, overwrite=True)
            errors.append(caught)

    with ThreadPoolExecutor(2) as executor:
        copy_of(photos, tmp_path, progress=progress, executor=executor)
    assert errors and Image.open(tmp_path / "folder/ant/0000.png").size == (16, 12)


def test_verify_names_each_change(tmp_path, cli):
    source, out = make_photos(tmp_path / "photos", 6), tmp_path / "out"
    done = cli("convert", source, out, "--format", "folder", "--size", 12, "--quality", 80)
    assert "Copied 6 images" in done.out
    for place in (out, out / "folder"):
        assert cli("verify", place, "--source", source).out == f"{out / 'folder'}: ok\n"
    save(source / "ant/0000.png", picture(99)), save(source / "ant/new.png", picture(9))
    (source / "bee/0001.jpg").unlink()
    found = cli("verify", out, "--source", source)
    for words in ("0000.png differs", "new.png is only in", "0001.jpg is no longer"):
        assert words in found.out and found.status == 1
    (out / "folder/cat/0002.jpg").write_bytes(b"short")
    (out / "folder/cat/0005.png").rename(out / "folder/cat/other.png")
    found = cli("verify", out)
    for words in ("0002.jpg is truncated", "0005.png is missing", "other.png is not of the copy"):
        assert words in found.out and found.status == 1
    record = json.loads((out / "fmtbench-folder.json").read_text())
    record["files"][0]["name"] = "../outside"
    (out / "fmtbench-folder.json").write_text(json.dumps(record))
    assert "is not inside" in cli("verify", out).out


@pytest.mark.parametrize(
    "options",
    [{"encoding": "raw"}, {"append": True}, {"mode": "gray"}, {"formats": "hdf5", "as_is": "*"}],
)
def test_options_that_do_not_apply_are_refused(photos, tmp_path, options):
    with pytest.raises(fmtbench.UsageError, match="folder"):
        fmtbench.convert(photos, tmp_path, **{"formats": "folder"} | options)
