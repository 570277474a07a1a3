"""Bands, pages and volumes, against tifffile, nibabel and numpy."""

import csv
import gzip
import os
import shutil
import sys

import nibabel
import numpy as np
import pytest
import tifffile
from helpers import picture, readers_of, save
from PIL import Image

import fmtbench
from fmtbench import transforms
from fmtbench.formats import EVERY_FORMAT

FORMATS = [name for name in EVERY_FORMAT if name != "caffe"]
GRAY = {"photometric": "minisblack"}


def numbers(seed, shape, dtype):
    values = np.random.default_rng(seed).uniform(-30_000, 30_000, shape)
    return (values if np.dtype(dtype).kind in "if" else np.abs(values).astype(int)).astype(dtype)


def write_nifti(path, array):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def fill(folder, suffix, write, shape, dtype, count=4):
    """The arrays that were written, by key."""
    arrays = {f"{'ab'[n % 2]}/{n}{suffix}": numbers(n, shape, dtype) for n in range(count)}
    for key, array in arrays.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        write(folder / key, array)
    return arrays


def pages(path, array, **options):
    tifffile.imwrite(path, array, **GRAY, **options)


def interleaved(path, array, **options):
    tifffile.imwrite(path, np.moveaxis(array, 0, 2), planarconfig="contig", **GRAY, **options)


def page_by_page(path, array):
    with tifffile.TiffWriter(path) as file:
        for page in array:
            file.write(page, metadata=None)
        file.write(array[0, ::2, ::2], subfiletype=1, metadata=None)


def assert_holds(dataset, arrays, name="image"):
    assert sorted(dataset.keys) == sorted(arrays)
    for key, sample in zip(dataset.keys, dataset, strict=True):
        np.testing.assert_array_equal(sample[name].numpy(), arrays[key], strict=True)


def copies(source, out, formats=("hdf5",), **options):
    fmtbench.convert(source, out, formats=formats, workers=1, **options)
    yield fmtbench.open(source, **options)
    for name in formats:
        yield from (fmtbench.open(out / name, reader) for reader in readers_of(name))


@pytest.mark.parametrize(
    ("write", "bands", "dtype"),
    [
        (interleaved, 13, "uint16"),
        (interleaved, 2, "uint8"),
        (lambda p, a: interleaved(p, a, compression="lzw", tile=(16, 16)), 4, "int16"),
        (lambda p, a: pages(p, a, planarconfig="separate", byteorder=">"), 5, "float32"),
        (lambda p, a: pages(p, a, bigtiff=True, compression="zlib"), 10, "uint8"),
        (lambda p, a: pages(p, a, imagej=True, truncate=True), 6, "uint16"),
        (lambda p, a: pages(p, a, truncate=True), 6, "uint8"),
        (lambda p, a: pages(p, a, ome=True), 7, "uint16"),
        (page_by_page, 3, "uint8"),
        (lambda p, a: pages(p, a[0]), 1, "float32"),
        (lambda p, a: pages(p, a[0]), 1, "float64"),
    ],
)
def test_every_band_and_page_of_a_tiff_arrives_unchanged(tmp_path, write, bands, dtype):
    arrays = fill(tmp_path / "in", ".tif", write, (bands, 18, 20), dtype)
    for dataset in copies(tmp_path / "in", tmp_path / "out"):
        assert_holds(dataset, arrays)


def test_the_pages_of_a_colour_tiff_follow_each_other(tmp_path):
    stack = numbers(0, (2, 8, 9, 3), "uint8")
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="rgb")
    assert_holds(fmtbench.open(tmp_path), {"a.tif": stack.transpose(0, 3, 1, 2).reshape(6, 8, 9)})


@pytest.mark.parametrize(
    ("suffix", "write", "shape", "mask_shape"),
    [
        (".tif", interleaved, (13, 18, 20), (18, 20)),
        (".tif", pages, (5, 18, 20), (5, 18, 20)),
        (".nii.gz", write_nifti, (6, 7, 8, 2), (6, 7, 8)),
        (".npz", np.savez_compressed, (2, 18, 20), (18, 20)),
    ],
)
def test_the_whole_way_with_masks(cli, tmp_path, suffix, write, shape, mask_shape):
    source, folder, out = tmp_path / "in", tmp_path / "masks", tmp_path / "out"
    arrays = fill(source, suffix, write, shape, "int16")
    masks = fill(folder, suffix, pages if suffix == ".tif" else write, mask_shape, "uint8")
    for dataset in copies(source, out, FORMATS, masks=folder):
        assert_holds(dataset, arrays)
        assert_holds(dataset, masks, "mask")
    batch = next(iter(fmtbench.Loader(dataset, 4, shuffle="block", device="cpu")))
    assert (batch["image"].shape[1:], batch["mask"].shape[1:]) == (shape, mask_shape)
    assert cli("verify", out, "--source", source, "--masks", folder).status == 0
    assert "int16" in cli("inspect", source, "--masks", folder).out
    fmtbench.convert(out / "zarr", tmp_path / "again", formats="lmdb", workers=1)
    assert_holds(fmtbench.open(tmp_path / "again/lmdb"), masks, "mask")
    assert_holds(fmtbench.open(tmp_path / "again/lmdb"), arrays)
    with pytest.raises(fmtbench.UsageError, match=r"(?i)caffe"):
        fmtbench.convert(source, tmp_path / "caffe", formats="caffe")
    fill(folder, suffix, pages if suffix == ".tif" else write, (9, 9), "uint8", count=1)
    with pytest.raises(fmtbench.SourceError, match=r"a/0\.\S+ is .*9.*, and its image is"):
        fmtbench.convert(source, tmp_path / "wrong", masks=folder, workers=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(2)])
def test_crops_and_flips_move_every_channel_and_the_mask(tmp_path, dtype, reuse):
    source, folder = tmp_path / "in", tmp_path / "masks"
    arrays = fill(source, ".tif", interleaved, (7, 18, 20), dtype)
    masks = fill(folder, ".tif", pages, (7, 18, 20), "uint8")
    steps = [transforms.CenterCrop(10), transforms.RandomHorizontalFlip(1)]
    for dataset in copies(source, tmp_path / "out", masks=folder):
        for batch in fmtbench.Loader(dataset, 2, transform=steps, reuse=reuse, device="cpu"):
            for name, written in (("image", arrays), ("mask", masks)):
                expected = [written[dataset.keys[i]][:, 4:14, 14:4:-1] for i in batch["index"]]
                np.testing.assert_array_equal(batch[name].numpy(), np.stack(expected), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_bands_of_many_sizes_are_resized_as_pillow_resizes_each(cli, tmp_path, dtype):
    source = tmp_path / "in"
    arrays = fill(source, ".tif", interleaved, (5, 18, 20), dtype)
    arrays |= fill(source, ".tif", interleaved, (5, 30, 24), dtype, count=1)
    for dataset in copies(source, tmp_path / "out"):
        loader = fmtbench.Loader(dataset, 4, size=8, reuse=fmtbench.Reuse(2), device="cpu")
        batch = next(iter(loader))
        for index, image in zip(batch["index"], batch["image"], strict=True):
            bands = map(Image.fromarray, arrays[dataset.keys[index]])
            expected = [band.resize((8, 8), Image.Resampling.BILINEAR) for band in bands]
            np.testing.assert_allclose(image.float(), np.stack(expected), atol=1)
    assert all(d[0]["image"].shape == (5, 6, 6) for d in copies(source, tmp_path / "b", size=6))
    assert '"version": 3' in (tmp_path / "b/hdf5/fmtbench.json").read_text()
    assert cli("inspect", tmp_path / "b", "--sheet", tmp_path / "sheet.png").status == 0
    assert "cannot hold bands" in cli("convert", source, tmp_path / "c", "--encoding", "png").err


def test_a_tiff_that_is_one_picture_stays_one_unless_bands_are_asked_for(tmp_path):
    def rgba(path, array):
        tifffile.imwrite(path, np.moveaxis(array, 0, 2), photometric="rgb")

    arrays = fill(tmp_path / "in", ".tif", rgba, (4, 8, 9), "uint8")
    assert fmtbench.open(tmp_path / "in")[0]["image"].shape == (3, 8, 9)
    for dataset in copies(tmp_path / "in", tmp_path / "out", mode="bands"):
        assert_holds(dataset, arrays)


@pytest.mark.parametrize(("suffix", "write"), [(".nii", write_nifti), (".npy", np.save)])
def test_the_mode_bands_makes_images_of_arrays(tmp_path, suffix, write):
    arrays = fill(tmp_path / "in", suffix, write, (12, 12, 5), "float32")
    for dataset in copies(tmp_path / "in", tmp_path / "out", mode="bands"):
        assert_holds(dataset, {key: np.moveaxis(a, 2, 0) for key, a in arrays.items()})
    fill(tmp_path / "in", suffix, write, (3, 12, 12), "float32")
    with pytest.raises(fmtbench.UsageError, match="channels last"):
        fmtbench.open(tmp_path / "in", mode="bands")


@pytest.mark.parametrize(("write", "words"), [(pages, "pages"), (interleaved, "bands")])
def test_a_stray_among_pictures_is_refused_by_name(tmp_path, write, words):
    for number in range(3):
        save(tmp_path / f"{number}.tif", picture(number))
    write(tmp_path / "z.tif", numbers(0, (10, 24, 32), "uint8"))
    with pytest.raises(fmtbench.SourceError, match=rf"z\.tif: it has more {words}"):
        fmtbench.open(tmp_path)[3]


def test_scaled_nifti_values_are_nibabels(tmp_path):
    image = nibabel.Nifti2Image(numbers(0, (4, 5, 6), "int16"), np.eye(4))
    image.header.set_slope_inter(0.5, -1024)
    nibabel.save(image, tmp_path / "a.nii")
    assert_holds(fmtbench.open(tmp_path), {"a.nii": nibabel.load(tmp_path / "a.nii").get_fdata()})


def test_every_array_of_a_npz_file_is_a_field_or_is_named(tmp_path):
    def write(path, array, **more):
        np.savez(path, label=array[0] > 0, vol=array, spacing=np.ones(3), name="text", **more)

    source = tmp_path / "in"
    arrays = fill(source, ".npz", write, (3, 6, 7), "float32")
    for dataset in copies(source, tmp_path / "out"):
        assert_holds(dataset, arrays)
        assert_holds(dataset, {key: array[0] > 0 for key, array in arrays.items()}, "mask")
        assert [*dataset.fields] == ["image", "label", "mask", "spacing"]
    result = fmtbench.convert(source, tmp_path / "b", formats="lmdb")
    assert result.left_out == {"array 'name' of each .npz file": 4}
    write(source / "b/9.npz", arrays["a/0.npz"], depth=np.ones(2))
    with pytest.raises(fmtbench.SourceError, match=r"9\.npz has the array 'depth'"):
        fmtbench.convert(source, tmp_path / "c", workers=1)


def test_npz_files_beside_pictures_make_no_class(tmp_path):
    save(tmp_path / "cat/1.png", picture(1))
    fill(tmp_path, ".npz", np.savez, (3,), "float32", count=1)
    assert fmtbench.open(tmp_path).classes == ["cat"]


def truncate(path):
    os.truncate(path, path.stat().st_size * 2 // 3)


def claim_too_much(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000, 30_000, 30_000))
    path.write_bytes(gzip.compress(header.binaryblock))


def mix_sizes(path):
    tifffile.imwrite(path, np.zeros((4, 4), "int16"), append=True)


@pytest.mark.parametrize(
    ("suffix", "write", "spoil", "words"),
    [
        (".tif", page_by_page, truncate, "truncated"),
        (".tif", page_by_page, mix_sizes, "pages differ"),
        (".nii.gz", write_nifti, truncate, ""),
        (".nii.gz", write_nifti, claim_too_much, "limit of 1 GiB"),
        (".npz", np.savez, lambda path: np.savez(path, np.array([{}])), "not numbers"),
    ],
)
def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, suffix, write, spoil, words):
    fill(tmp_path / "in", suffix, write, (6, 18, 20), "int16")
    spoil(tmp_path / f"in/b/1{suffix}")
    result = fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="lmdb", on_error="skip")
    ((key, reason),) = result.skipped
    assert (result.count, key) == (3, f"b/1{suffix}") and words in reason


@pytest.mark.parametrize(
    ("suffix", "write", "library", "extra"),
    [(".tif", pages, "tifffile", "tiff"), (".nii", write_nifti, "nibabel", "nifti")],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, suffix, write, library, extra):
    fill(tmp_path, suffix, write, (6, 8, 8), "uint8")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(fmtbench.UsageError, match=rf"\[{extra}\]"):
        fmtbench.open(tmp_path)


def test_run_measures_bands_in_an_archive(cli, tmp_path):
    fill(tmp_path / "in", ".tif", interleaved, (5, 8, 8), "int16", count=16)
    source = shutil.make_archive(tmp_path / "in", "zip", tmp_path / "in")
    case = ("--format", "hdf5", "--reader", "direct", "--reuse", 1, "--storage", "ssd")
    result = cli("run", source, "--out", tmp_path / "out", *case, "--repeats", 1, "--seconds", 0.01)
    assert result.status == 0, result.err
    with open(tmp_path / "out/results.csv", newline="") as file:
        assert {row["status"] for row in csv.DictReader(file)} == {"ok"}
