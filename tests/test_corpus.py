"""Real files that other people made. Set FMTBENCH_CORPUS to a folder of them to run these."""

import os
from pathlib import Path

import pytest
import torch

import fmtbench

CORPUS = Path(os.environ.get("FMTBENCH_CORPUS", os.devnull))
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="FMTBENCH_CORPUS is not set")


@pytest.mark.parametrize("settings", [{}, {"size": 20, "fit": "pad"}, {"mode": "gray"}], ids=str)
def test_odd_images_read_alike_everywhere(tmp_path, settings):
    expected = list(fmtbench.open(CORPUS / "odd", "library", **settings))
    assert len(expected) == sum(path.is_file() for path in (CORPUS / "odd").rglob("*"))
    for encoding in ("raw", "original"):
        out = tmp_path / encoding
        fmtbench.convert(
            CORPUS / "odd",
            out,
            formats="webdataset",
            encoding=encoding,
            keep_order=True,
            **settings,
        )
        for reader in ("direct", "library"):
            found = list(fmtbench.open(out / "webdataset", reader))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_one_portrait_in_every_orientation():
    portraits = [sample["image"].float() for sample in fmtbench.open(CORPUS / "odd/exif", size=32)]
    assert len(portraits) == 9
    assert all((each - portraits[1]).abs().mean() < 2 for each in portraits)


def test_masks_splits_and_lists(tmp_path):
    membrane = fmtbench.open(CORPUS / "membrane/image", masks=CORPUS / "membrane/label", size=100)
    assert {int(value) for sample in membrane for value in sample["mask"].unique()} == {0, 255}
    blood = fmtbench.convert(CORPUS / "blood/images", tmp_path, formats="hdf5", size=16)
    assert (blood.count, len(blood.datasets)) == (364, 3)
    assert fmtbench.open(CORPUS / "lists/comma/annotation.txt")[0]["label"] == 490
