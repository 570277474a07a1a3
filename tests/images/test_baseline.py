"""fmtbench's own JPEG decoder, against Pillow's libjpeg."""

import os
import random
import subprocess
import sys

import jpegs
import numpy as np
import pytest
import simplejpeg
import torch
from helpers import photograph, save
from jpegs import any_box, any_jpeg, by_pillow, decoded, encoded

import fmtbench
from fmtbench import transforms as T
from fmtbench.core.simd import has_feature
from fmtbench.images import jpeg

SIZE = (40, 56)
PIXELS = np.asarray(photograph(0, *SIZE))
SOUND = encoded(PIXELS)
used_by_loaders = pytest.mark.skipif(not has_feature("avx2"), reason="this processor has no AVX2")


def test_any_box_of_any_file_is_pillows():
    rng = random.Random(0)
    for _ in range(300):
        data = any_jpeg(rng, size := (rng.randint(1, 90), rng.randint(32, 150)))
        wanted = by_pillow(data)
        assert np.array_equal(decoded([data], size)[0], wanted)
        for box in (any_box(rng, size) for _ in range(8)):
            assert np.array_equal(decoded([data], size, box)[0], wanted[box])


def test_each_file_of_a_batch_has_its_own_tables():
    rng = random.Random(0)
    files = [any_jpeg(rng, SIZE) for _ in range(60)]
    assert np.array_equal(decoded(files, SIZE), [*map(by_pillow, files)])


def without(data, marker):
    kept = (data[at:end] for mark, at, end in jpeg._segments(data) if mark != marker)
    return data[:2] + b"".join(kept) + data[data.index(b"\xff\xda") :]


DECLINED = {
    "progressive": encoded(PIXELS, progressive=True),
    "restarts": encoded(PIXELS, restart_marker_rows=1),
    "stored as RGB": encoded(PIXELS, keep_rgb=True),
    "RGB by its names alone": without(encoded(PIXELS, keep_rgb=True), 0xEE),
    "CMYK": simplejpeg.encode_jpeg(np.dstack([PIXELS, PIXELS[..., 0]]), colorspace="CMYK"),
    "4:4:0": simplejpeg.encode_jpeg(PIXELS, colorsubsampling="440"),
    "4:1:1": simplejpeg.encode_jpeg(PIXELS, colorsubsampling="411"),
    "steps of 16 bits": encoded(PIXELS, qtables=[[300] * 64] * 2),
    "no Huffman codes": without(SOUND, 0xC4),
    "no steps": without(SOUND, 0xDB),
    "another size": encoded(PIXELS[:-1]),
    "cut short": SOUND[:-40],
    "cut short and closed": SOUND[:-40] + b"\xff\xd9",
    "bytes left over": SOUND[:-2] + b"ab\xff\xd9",
    "empty": b"",
}


@pytest.mark.parametrize("kind", DECLINED)
def test_what_is_unusual_is_left_to_the_library(kind):
    assert decoded([SOUND, SOUND], SIZE) is not None
    assert decoded([DECLINED[kind]], SIZE) is None
    assert decoded([SOUND, DECLINED[kind]], SIZE) is None


def test_damage_gives_libjpegs_pixels_or_none_and_stays_in_bounds(tmp_path):
    checking = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, jpegs.__file__, "20000"], env=checking, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("jpegs")
    for number in range(12):
        save(
            root / f"{number % 2}/{number}.jpg", photograph(number, 90, 120), subsampling=number % 3
        )
    return root


@used_by_loaders
@pytest.mark.parametrize("steps", [None, T.RandomCrop(40)])
def test_a_loader_needs_no_library_for_ordinary_files(folder, monkeypatch, steps):
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *_, **__: pytest.fail("It was called."))
    (batch,) = fmtbench.Loader(fmtbench.open(folder), transform=steps, workers=0)
    assert len(batch["image"]) == 12


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(48), T.RandomHorizontalFlip()],
        [T.RandomVerticalFlip(), T.RandomCrop(30), T.Resize((50, 70))],
        [T.RandomCrop(40), T.RandomCrop(44, padding=6), T.GaussianBlur(5)],
        [T.Resize(64), T.CenterCrop(30)],
        T.Views(T.RandomCrop(20), T.RandomResizedCrop(48), T.RandomCrop(30)),
    ],
    ids=["resized crop", "crop and resize", "padding", "resize and crop", "views"],
)
def test_no_pixel_outside_the_decoded_box_is_read(folder, monkeypatch, steps):
    def images(level):
        def decode(data, size, box, reduction):
            assert reduction == 1
            (top, left, height, width), whole = box, by_pillow(data)
            pixels = whole.copy() if level is None else np.full_like(whole, level)
            within = np.s_[top : top + height, left : left + width]
            pixels[within] = whole[within]
            return pixels

        monkeypatch.setattr(jpeg, "decode_box", decode)
        loader = fmtbench.Loader(fmtbench.open(folder), transform=steps, workers=0, seed=0)
        return next(iter(loader))["image"]

    torch.testing.assert_close(images(255), images(None), rtol=0, atol=0)
