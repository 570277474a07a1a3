"""A zip or a tar of a folder, against the folder itself."""

import gc
import io
import os
import pickle
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch
from helpers import make_photos, picture, save, snapshot

import fmtbench
from fmtbench.storage import archives


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/fmtbench/unpacked"


@pytest.fixture
def folder(tmp_path):
    root = make_photos(tmp_path / "sets/photos", 6)
    (root / "bat").mkdir()
    for name in ("cat/cat.1.jpg", "cat/cat.2.jpg", "bee/deep/\u00e9 \u732b.png"):
        save(root / name, picture(len(name)))
    (root / "ant/twin.png").hardlink_to(root / "ant/0000.png")
    (root / "ant/link.png").symlink_to("../cat/0005.png")
    return root


def copies(cache):
    return [*cache.glob("*")]


def pack(folder, kind="zip", levels=1, name="all"):
    top = folder.parents[levels - 1] if levels else folder
    return shutil.make_archive(folder.parents[1] / name, kind, top, folder.relative_to(top))


def tar_of(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, content, *kind in [("cat", b"", tarfile.DIRTYPE), *members]:
            info = tarfile.TarInfo(name)
            if kind:
                info.type, info.linkname, content = kind[0], content or "", b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("levels", [0, 1, 2])
@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder(folder, kind, levels):
    archive, expected = pack(folder, kind, levels), fmtbench.open(folder)
    for reader in ("direct", "library"):
        dataset = fmtbench.open(archive, reader)
        assert (dataset.keys, dataset.classes) == (expected.keys, ["ant", "bat", "bee", "cat"])
        assert str(dataset.path).startswith(archive)
        torch.testing.assert_close(list(dataset), list(expected), rtol=0, atol=0)


def test_converting_gives_the_folders_shards_and_leaves_no_copy(cli, folder, tmp_path, cache):
    archive = pack(folder, "gztar")
    for source, out in ((archive, "a"), (folder, "b")):
        fmtbench.convert(source, tmp_path / out, formats="webdataset", workers=1)
    ours, theirs = (snapshot(tmp_path / out / "webdataset") for out in "ab")
    assert ours["shard-00000.tar"] == theirs["shard-00000.tar"]
    assert ours["fmtbench-index.npz"] == theirs["fmtbench-index.npz"]
    assert copies(cache) == []
    # The same stamp again, or an interrupted conversion could not be resumed.
    assert fmtbench.convert(archive, tmp_path / "a", formats="webdataset", resume=True).count == 11
    assert cli("verify", tmp_path / "a", "--source", archive).status == 0
    assert "11 samples" in cli("inspect", archive).out


def test_splits_masks_lists_and_merges_reach_into_archives(tmp_path):
    root = tmp_path / "sets/all"
    for split in ("train", "val"):
        save(root / "images" / split / "cat/1.png", picture(1))
        save(root / "masks" / split / "cat/1.png", picture(1).convert("L"))
    save(root / "images/train/dog/1.png", picture(2))
    (root / "list.csv").write_text("images/val/cat/1.png,7\n")
    archive = pack(root)
    with pytest.raises(fmtbench.SourceError, match=r"such as \S+/all\.zip/all/images/train"):
        fmtbench.open(f"{archive}/images")
    assert "mask" in fmtbench.open(f"{archive}/images/val", masks=f"{archive}/masks/val")[0]
    assert fmtbench.open(f"{archive}/all/list.csv").labels.tolist() == [7]
    other = pack(make_photos(tmp_path / "sets/more", 2), "tar", name="more")
    fmtbench.convert([f"{archive}/images/val", other], tmp_path / "out", formats="lmdb")
    keys = fmtbench.open(tmp_path / "out/lmdb").keys
    assert {"all.zip/all/images/val/cat/1.png", "more.tar/more/ant/0000.png"} < {*keys}


def test_errors_name_the_archive_and_not_the_copy(folder, tmp_path):
    (folder / "cat/bad.jpg").write_text("not an image")
    with pytest.raises(fmtbench.SourceError) as caught:
        fmtbench.convert(archive := pack(folder), tmp_path / "out", workers=1)
    assert f"Cannot decode {archive}/photos/cat/bad.jpg" in str(caught.value)


def test_a_tar_of_files_alone_keeps_a_class_that_comes_late(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("fmtbench.sources.files.archives._SNIFFED", 2)
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for name in ("ant/0000.png", "ant/0003.jpg", "bee/0001.jpg"):
            archive.add(folder / name, name)
    assert fmtbench.open(tmp_path / "all.tar").labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("other", ["cls", "json"])
def test_a_webdataset_that_tar_packed_keeps_its_meaning(tmp_path, other):
    for number in range(3):
        path = save(tmp_path / f"sets/shard/part{number}/{number}.png", picture(number))
        path.with_suffix(f".{other}").write_text("5" if other == "cls" else '{"label": 5}')
    dataset = fmtbench.open(pack(tmp_path / "sets/shard", "tar"))
    assert (dataset.format, dataset.labels.tolist()) == ("webdataset", [5, 5, 5])


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("../../out.png", b"x")], "outside it"),
        ([("{tmp}/out.png", b"x")], "outside it"),
        ([("cat/a.png", "../../../secret.png", tarfile.SYMTYPE)], "link to a place outside"),
        ([("cat/a.png", "../secret.png", tarfile.LNKTYPE)], "outside it"),
        ([("up", "{tmp}", tarfile.SYMTYPE), ("up/out.png", b"x")], "clash at the name 'up'"),
        ([("a", ".", tarfile.SYMTYPE), ("b.png", "a/../x", tarfile.SYMTYPE)], "outside it"),
        ([("cat/a.png", b"x"), ("cat/./a.png", b"y")], "clash at the name 'cat/a.png'"),
        ([("cat/a.png", None, tarfile.FIFOTYPE)], "device or a pipe"),
        ([("a/" * 70 + "a.png", b"x")], "64 folders"),
    ],
)
def test_no_member_leads_outside_or_replaces_another(tmp_path, cache, members, words):
    filled = [[p.format(tmp=tmp_path) if isinstance(p, str) else p for p in m] for m in members]
    with pytest.raises(fmtbench.SourceError, match=rf"Cannot unpack \S+bad\.tar: .*{words}"):
        fmtbench.open(tar_of(tmp_path / "bad.tar", ("cat/0.png", b"x"), *filled))
    assert (copies(cache), [*tmp_path.rglob("out.png")]) == ([], [])


def test_zips_are_held_to_the_same_rules(tmp_path):
    link = zipfile.ZipInfo("cat/a.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for number, name in enumerate([link, "..\\out.png", "C:\\out.png"]):
        with zipfile.ZipFile(path := tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr(name, str(tmp_path))
        with pytest.raises(fmtbench.SourceError, match="outside it"):
            fmtbench.open(path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_limits(folder, monkeypatch, kind):
    (folder / "cat/zeros.png").write_bytes(bytes(8 << 20))
    archive = pack(folder, kind)
    for name, value, words in [
        ("FREE_BYTES", 0, "100 times its own size"),
        ("MAX_MEMBERS", 5, "limit of 5 members"),
        ("MAX_FILE_BYTES", 1 << 20, "zeros.png' is beyond the limit"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(fmtbench.SourceError, match=words):
            patch.setattr(archives, name, value)
            fmtbench.open(archive)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_truncated_archive_is_never_a_smaller_dataset(folder, kind):
    archive = pack(folder, kind)
    whole = os.path.getsize(archive)
    for size in (whole * 2 // 3 // 512 * 512, whole // 3):
        os.truncate(archive, size)
        with pytest.raises(fmtbench.SourceError, match=os.path.basename(archive)):
            fmtbench.open(archive)


HOLDER = """
import sys, pathlib
from fmtbench.storage.unpacked import unpacked
print(unpacked(pathlib.Path(sys.argv[1])), flush=True)
sys.stdin.read()
"""


def test_a_copy_stays_while_it_is_read_and_goes_even_after_a_kill(folder, tmp_path, cache):
    archive = pack(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, archive], **pipes) as holder:
        copy = holder.stdout.readline().strip()
        fmtbench.convert(archive, tmp_path / "a", formats="lmdb", workers=1)
        assert os.path.isfile(f"{copy}/photos/ant/0000.png")
        holder.kill()
    fmtbench.convert(pack(folder, "tar"), tmp_path / "b", formats="lmdb", workers=1)
    assert copies(cache) == []


@pytest.mark.parametrize(("charset", "names"), [("gbk", "狗猫"), ("shift_jis", "能表")])
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_names_in_another_character_set(tmp_path, kind, charset, names):
    # zipfile writes only ASCII and UTF-8, so stand-ins of the same length are replaced.
    stand_ins = dict(zip(("@1", "@2"), names, strict=True))
    for name in stand_ins:
        save(tmp_path / "sets/all" / name / "a.png", picture(0))
    archive = tmp_path / f"all.{kind}"
    if kind == "zip":
        data = (tmp_path / pack(tmp_path / "sets/all", levels=0)).read_bytes()
        for name, real in stand_ins.items():
            data = data.replace(f"{name}/".encode(), f"{real}/".encode(charset))
        archive.write_bytes(data)
        with pytest.raises(fmtbench.SourceError, match=f"--charset {charset}"):
            fmtbench.open(archive)
    else:
        with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT, encoding=charset) as packed:
            for name, real in stand_ins.items():
                packed.add(tmp_path / "sets/all" / name, real)
    assert fmtbench.open(archive, charset=charset).classes == [*names]


def test_a_copy_lasts_as_long_as_its_dataset_and_comes_back_with_a_pickle(folder, cache):
    dataset = fmtbench.open(archive := pack(folder))
    saved, first = pickle.dumps(dataset), dataset[0]
    del dataset
    gc.collect()
    assert copies(cache) == []
    torch.testing.assert_close(pickle.loads(saved)[0], first)
    gc.collect()
    os.utime(archive, (1, 1))
    with pytest.raises(fmtbench.SourceError, match="has changed since it was opened"):
        pickle.loads(saved)
    assert copies(cache) == []
