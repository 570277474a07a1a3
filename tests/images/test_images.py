import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
import torch
from helpers import picture, save
from PIL import Image, ImageOps

import fmtbench
from fmtbench.formats import READERS
from fmtbench.images import jpeg


def delivered(folder, encodings=("raw", "original", "png"), **settings):
    """The one image in `folder` as H x W x C, which every encoding and reader must agree on."""
    found = [fmtbench.open(folder, reader, **settings)[0]["image"] for reader in READERS]
    for encoding in encodings:
        out = folder.with_name(f"{folder.name}-{encoding}")
        fmtbench.convert(folder, out, formats="lmdb", encoding=encoding, overwrite=True, **settings)
        found += [fmtbench.open(out / "lmdb", reader)[0]["image"] for reader in READERS]
    assert all(torch.equal(each, found[0]) for each in found)
    return found[0].permute(1, 2, 0).numpy().astype(int)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "in"


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_is_applied(folder, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(save(folder / f"x.{suffix}", picture(1, 96, 160), exif=exif)) as image:
        upright = ImageOps.exif_transpose(image)
    assert np.array_equal(delivered(folder, ["original"]), upright)
    expected = ImageOps.fit(upright, (12, 10), Image.Resampling.BILINEAR)
    assert np.abs(delivered(folder, ["raw"], size=(10, 12), fit="crop") - expected).mean() < 3


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "jpg", (255, 0, 0)),
        (Image.new("L", (9, 9), 90), "jpg", (90, 90, 90)),
        (Image.new("RGB", (9, 9), (0, 102, 204)).quantize(), "gif", (0, 102, 204)),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 0)), "png", (255, 255, 255)),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 128)), "tiff", (127, 127, 255)),
        (Image.new("LA", (9, 9), (0, 128)), "png", (127, 127, 127)),
        (Image.new("1", (9, 9), 1), "bmp", (255, 255, 255)),
        (Image.new("F", (9, 9), 0.5), "tiff", (128, 128, 128)),
    ],
)
def test_colours(folder, image, suffix, colour):
    save(folder / f"x.{suffix}", image)
    assert np.abs(delivered(folder, mode="rgb") - colour).max() <= 1
    luma = np.dot(colour, [0.299, 0.587, 0.114])
    gray = delivered(folder, mode="gray")
    assert gray.shape == (9, 9, 1)
    assert np.abs(gray - luma).max() <= 1.5


def test_changes_of_colour_are_counted(cli, folder, tmp_path):
    for number, mode in enumerate(["RGB", "CMYK", "L", "L"]):
        save(folder / f"{number}.jpg", picture(0).convert(mode))
    assert "colour mode: gray (2), cmyk (1)." in cli("convert", folder, tmp_path / "out").out


def test_sixteen_bits_are_scaled_or_kept_and_never_clipped(folder):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    save(folder / "ramp.png", Image.fromarray(ramp))
    assert np.array_equal(delivered(folder, mode="rgb")[..., 1], ramp >> 8)
    assert np.array_equal(delivered(folder)[..., 0], ramp)
    assert delivered(folder, mode="gray16", size=2).mean() == pytest.approx(32767.5, abs=1)
    with pytest.raises(fmtbench.UsageError, match="JPEG cannot hold"):
        delivered(folder, ["jpeg"], mode="gray16")
    save(folder / "wide.tiff", Image.new("F", (256, 256), 300.0))
    with pytest.raises(fmtbench.SourceError, match="would be clipped"):
        delivered(folder, mode="rgb")


def test_the_type_comes_from_the_content_and_original_keeps_the_bytes(folder, tmp_path):
    path = save(folder / "x.JPEG", picture(0), format="PNG")
    assert np.array_equal(delivered(folder), picture(0))
    fmtbench.convert(folder, tmp_path / "out", formats="webdataset", encoding="original", size=8)
    tar = (tmp_path / "out/webdataset/shard-00000.tar").read_bytes()
    assert path.read_bytes() in tar
    assert b".png\0" in tar[:100]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_downscaling_is_antialiased(folder, suffix):
    stripes = np.tile(np.array([0, 0, 255], np.uint8), (600, 200))
    save(folder / f"x.{suffix}", Image.fromarray(stripes))
    assert np.abs(delivered(folder, size=37) - 85).max() < 8


@pytest.mark.parametrize(
    ("fit", "shape", "corner"),
    [("stretch", (8, 8), 40), ("crop", (8, 8), 200), ("pad", (8, 8), 0), ("shorter", (8, 24), 40)],
)
def test_fits(folder, fit, shape, corner):
    pixels = np.full((30, 90), 40, np.uint8)
    pixels[:, 30:60] = 200
    save(folder / "x.png", Image.fromarray(pixels))
    image = delivered(folder, size=8, fit=fit)
    assert (image.shape[:2], image[0, 0, 0]) == (shape, corner)
    assert image[4, shape[1] // 2, 0] > 195


def test_too_many_pixels_are_refused_from_the_header(folder, tmp_path):
    stream = io.BytesIO()
    picture(0).save(stream, "PNG")
    data = bytearray(stream.getvalue())
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    folder.mkdir()
    (folder / "huge.png").write_bytes(data)
    with pytest.raises(fmtbench.SourceError, match=r"huge\.png.*limit of 178,?956,?970 pixels"):
        fmtbench.convert(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
@pytest.mark.parametrize("size", [60, 11])
def test_a_jpeg_that_is_decoded_only_as_far_as_its_crop_gives_the_same_pixels(
    tmp_path, options, size
):
    noise = np.random.default_rng(0).integers(0, 256, (333, 250, 3), dtype=np.uint8)
    for number in range(24):
        save(tmp_path / f"{number}.jpg", Image.fromarray(noise), **options)
    crop = fmtbench.transforms.RandomResizedCrop(size)
    direct, library = (
        next(iter(fmtbench.Loader(fmtbench.open(tmp_path, reader), transform=crop, workers=0)))
        for reader in ("direct", "library")
    )
    assert (direct["image"] == library["image"]).all()


def test_one_odd_jpeg_in_a_batch_of_like_ones(tmp_path):
    for number in range(4):
        save(tmp_path / f"{number}.jpg", picture(number, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 3
    save(tmp_path / "2.jpg", picture(2, 16, 16), exif=exif)
    direct, library = (list(fmtbench.open(tmp_path, reader)) for reader in ("direct", "library"))
    assert all((a["image"] == b["image"]).all() for a, b in zip(direct, library, strict=True))


@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411", "Gray"])
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_the_top_of_a_jpeg_is_that_of_the_whole(subsampling, reduction):
    noise = np.random.default_rng(0).integers(0, 256, (97, 70, 3), np.uint8)
    data = simplejpeg.encode_jpeg(noise, 90, "RGB", subsampling)
    whole = jpeg.decode_box(data, (97, 70), (0, 0, 97, 70), reduction)
    for rows in range(1, 97):
        top = jpeg.decode_box(data, (97, 70), (0, 0, rows, 70), reduction)
        right = -(-rows // reduction) + (reduction > 1)
        assert np.array_equal(top[:right], whole[:right])
