"""No bit of a deep image is lost unasked, and ImageFolder has torchvision's pixels."""

import csv
import io
import itertools
import json
import os

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
import tifffile
import torch
import torchvision
from helpers import picture, save
from PIL import Image
from pyarrow import parquet
from torchvision import transforms

import fmtbench


def values(shape, dtype="uint16", top=4096):
    low = -top if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng(0).uniform(low, top, shape).astype(dtype)


def saved(array, kind):
    stream = io.BytesIO()
    Image.fromarray(array).save(stream, kind)
    return stream.getvalue()


def tiff(array, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, array, **options)
    return stream.getvalue()


DEEP = {
    "gray.png": (values((6, 8)), imagecodecs.png_encode),
    "dark.png": (values((6, 8), top=200), imagecodecs.png_encode),
    "colour.png": (values((6, 8, 3)), imagecodecs.png_encode),
    "alpha.png": (values((6, 8, 2)), imagecodecs.png_encode),
    "gray.pgm": (values((6, 8)), lambda array: saved(array, "PPM")),
    "colour.jp2": (values((6, 8, 3)), lambda array: imagecodecs.jpeg2k_encode(array, level=0)),
    "gray.tif": (values((6, 8)), tiff),
    "colour.tif": (values((6, 8, 3)), lambda array: tiff(array, photometric="rgb")),
    "float.tif": (values((6, 8), "float32", 1), tiff),
    "wide.tif": (values((6, 8)).astype("int32"), tiff),
}


def assert_holds(dataset, array, name="image"):
    found = dataset[0][name].permute(1, 2, 0).numpy()
    np.testing.assert_array_equal(found, np.atleast_3d(array), strict=True)


@pytest.mark.parametrize("name", DEEP)
def test_every_kind_of_source_keeps_its_depth(tmp_path, name):
    array, encode = DEEP[name]
    folder, data = tmp_path / "in", bytes(encode(array))
    folder.mkdir()
    (folder / name).write_bytes(data)
    (tmp_path / "list.txt").write_text(f"in/{name} 1")
    parquet.write_table(pa.table({"image": [data]}), tmp_path / "a.parquet", compression="none")
    paths = [folder, tmp_path / "list.txt", tmp_path / "a.parquet"]
    for path in paths:
        assert_holds(fmtbench.open(path), array)
        assert fmtbench.open(path, mode="rgb")[0]["image"].dtype == torch.uint8
    for number, source in enumerate([*paths, [{"image": data}], tmp_path / "0/lmdb"]):
        fmtbench.convert(source, tmp_path / str(number), formats="lmdb", workers=0)
        assert_holds(fmtbench.open(tmp_path / f"{number}/lmdb"), array)
    assert fmtbench.open(folder, size=3)[0]["image"].numpy().dtype == array.dtype


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_decoded_pillow_images_keep_their_depth(tmp_path, dtype):
    array = values((6, 8), dtype)
    fmtbench.convert([(Image.fromarray(array), 0)], tmp_path, formats="hdf5", workers=0)
    assert_holds(fmtbench.open(tmp_path / "hdf5"), array)


def test_a_stray_of_another_kind_of_source_is_refused_too(tmp_path):
    files = [saved(np.asarray(picture(0)), "PNG")] * 3 + [saved(values((24, 32)), "PNG")]
    parquet.write_table(pa.table({"image": files}), tmp_path / "a.parquet")
    arrays = [{"image": values((6, 8, channels), "uint8", 256)} for channels in (1, 1, 3)]
    for number, source in enumerate([tmp_path / "a.parquet", arrays]):
        options = {"out": tmp_path / str(number), "formats": "hdf5", "workers": 0}
        with pytest.raises(fmtbench.SourceError, match="would lose; pass --mode"):
            fmtbench.convert(source, **options)
        assert fmtbench.convert(source, mode="rgb", overwrite=True, **options).count >= 3


def test_each_field_has_its_own_depth(tmp_path):
    save(tmp_path / "a.png", picture(0, 6, 8))
    save(tmp_path / "b.png", Image.fromarray(values((6, 8))))
    (tmp_path / "list.csv").write_text("rgb,depth\na.png,b.png")
    fmtbench.convert(tmp_path / "list.csv", tmp_path / "out", formats="hdf5", workers=0)
    assert_holds(fmtbench.open(tmp_path / "out/hdf5"), np.asarray(picture(0, 6, 8)))
    assert_holds(fmtbench.open(tmp_path / "out/hdf5"), values((6, 8)), "image2")


@pytest.mark.parametrize("deep", [False, True], ids=["among photographs", "among deep images"])
def test_a_stray_that_would_lose_bits_is_refused_until_a_mode_is_given(tmp_path, deep):
    folder, options = tmp_path / "in", {"formats": "lmdb", "workers": 0}
    kinds = [(picture(0), "jpg"), (Image.fromarray(values((24, 32))), "png")]
    (usual, suffix), (stray, its_suffix) = kinds[::-1] if deep else kinds
    for number in range(3):
        save(folder / f"{number}.{suffix}", usual)
    fmtbench.convert(folder, tmp_path / "out", **options)
    save(folder / f"z.{its_suffix}", stray)
    mode = "gray16" if deep else "rgb"
    for attempt in (
        lambda: fmtbench.open(folder)[3],
        lambda: fmtbench.convert(folder, tmp_path / "other", **options),
        lambda: fmtbench.convert(folder, tmp_path / "out", append=True, **options),
    ):
        with pytest.raises(fmtbench.SourceError, match=rf"z\.{its_suffix}.*--mode {mode} to acc"):
            attempt()
    assert fmtbench.convert(folder, tmp_path / "out", append=True, mode=mode, **options).count == 1


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32"]
)
def test_a_tiff_of_any_layout_has_tifffiles_values(tmp_path, dtype):
    kinds = ("minisblack", "miniswhite", "rgb", "planes")
    for kind, order, compression in itertools.product(kinds, "<>", (None, "zlib", "lzw")):
        if (kind, dtype) == ("miniswhite", "uint8"):  # An ordinary picture, with white as 0.
            continue
        shape = {"rgb": (6, 8, 3), "planes": (3, 6, 8)}.get(kind, (6, 8))
        options = {"photometric": kind, "byteorder": order, "compression": compression}
        options |= {"photometric": "rgb", "planarconfig": "separate"} if kind == "planes" else {}
        array = values(shape, dtype, 100 if "8" in dtype else 30_000)
        (tmp_path / "a.tif").write_bytes(tiff(array, **options))
        expected = array if kind == "planes" else np.moveaxis(np.atleast_3d(array), 2, 0)
        found = fmtbench.open(tmp_path)[0]["image"].numpy()
        expected = np.broadcast_to(expected, found.shape)
        np.testing.assert_array_equal(found, expected, strict=True, err_msg=str(options))


@pytest.mark.parametrize("kind", ["imagej", "shaped", "ome"])
@pytest.mark.parametrize("truncate", [True, False])
@pytest.mark.parametrize("share", [0.2, 0.6, 0.9])
def test_a_stack_that_is_cut_short_is_an_error(tmp_path, kind, truncate, share):
    options = {kind: True, "truncate": truncate and kind != "ome", "photometric": "minisblack"}
    tifffile.imwrite(path := tmp_path / "a.tif", values((10, 64, 64)), **options)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(fmtbench.SourceError, match=r"a\.tif"):
        fmtbench.open(tmp_path)[0]


@pytest.mark.parametrize("flags", ["--size 8", "--transform train:8", "--size 8 --mode rgb"])
def test_a_run_measures_deep_images(cli, tmp_path, flags):
    for number in range(8):
        save(tmp_path / f"in/{number % 2}/{number}.png", Image.fromarray(values((24, 32)) + number))
    quick = "--format hdf5 --reader direct --reuse 1 --storage ssd --repeats 1 --seconds 0.01"
    quick += " --shuffle block --encoding png"
    result = cli("run", tmp_path / "in", *quick.split(), *flags.split(), "--out", tmp_path / "out")
    assert result.status == 0, result.out + result.err
    with open(tmp_path / "out/results.csv") as file:
        assert {row["status"] for row in csv.DictReader(file)} == {"ok"}
    [advice] = json.loads((tmp_path / "out/advice.json").read_text()).values()
    assert ("rgb" in str(advice)) == ("rgb" in flags)


def test_a_run_says_how_to_give_a_transform_8_bits(cli, tmp_path):
    save(tmp_path / "in/a.png", Image.fromarray(values((24, 32))))
    (tmp_path / "job.py").write_text(
        "from torchvision import transforms as T\n"
        "steps = T.Compose([T.CenterCrop(8), T.ToTensor(), T.Normalize([0] * 3, [1] * 3)])"
    )
    command = ("run", tmp_path / "in", "--transform", f"{tmp_path}/job.py:steps", "--dry-run")
    assert "--mode rgb" in " ".join(cli(*command).err.split())
    assert cli(*command, "--mode", "rgb").status == 0


def assert_as_torchvision(root):
    flipped = transforms.Compose([transforms.RandomHorizontalFlip(1), transforms.PILToTensor()])
    for fuse, steps in itertools.product((True, False), (flipped, transforms.PILToTensor())):
        ours = fmtbench.ImageFolder(root, steps, fuse=fuse)
        theirs = torchvision.datasets.ImageFolder(root, steps)
        for found, expected in zip(ours.__getitems__(range(len(ours))), theirs, strict=True):
            assert torch.equal(found[0], expected[0])


@pytest.mark.filterwarnings("error:.*clipped")
def test_an_image_folder_has_torchvisions_pixels(tmp_path):
    for orientation, suffix in itertools.product(range(1, 9), ("jpg", "png", "webp", "tif")):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tmp_path / f"a/{orientation}.{suffix}", picture(orientation), exif=exif)
    faded = picture(0)
    faded.putalpha(picture(1).convert("L"))
    save(tmp_path / "b/rgba.png", faded)
    save(tmp_path / "b/la.png", faded.convert("LA"))
    save(tmp_path / "b/palette.png", picture(0).quantize(), transparency=0)
    save(tmp_path / "b/cmyk.jpg", picture(0).convert("CMYK"))
    assert_as_torchvision(tmp_path)


@pytest.mark.parametrize("name", ["gray.png", "colour.png", "float.tif"])
def test_an_image_folder_clips_deep_images_as_torchvision_does_and_says_so(tmp_path, name):
    array, encode = DEEP[name]
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_bytes(encode(array))
    with pytest.warns(UserWarning, match=r"clipped.*fmtbench\.open") as caught:
        [*fmtbench.ImageFolder(tmp_path)]
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="clipped"):
        assert_as_torchvision(tmp_path)
