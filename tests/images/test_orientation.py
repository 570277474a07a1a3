"""Masks and boxes stay on a marked object, however its image is turned, resized or cut."""

import io
import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pytest
import tifffile
import torch
from helpers import save
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pyarrow import parquet

import fmtbench
from fmtbench import transforms

WAYS = ("stored", "upright")
ADVICE = "--drawn-on stored.*--drawn-on upright"


def tag(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def shown(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def box_of(marked):
    rows, columns = np.nonzero(np.asarray(marked))
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


def write(root, orientation, way, kind="png", size=(32, 48), box=(8, 0, 16, 8)):
    """One image with a white object, its mask, and its box in COCO's file and in a list."""
    marked = np.zeros(size, np.uint8)
    marked[box[1] : box[3], box[0] : box[2]] = 1
    name = f"a.{kind.replace('bands', 'tif')}"
    if kind == "bands":
        (root / "images").mkdir(parents=True)
        tags = [(274, "H", 1, orientation)]
        tifffile.imwrite(root / "images" / name, np.stack([marked * 255] * 5), extratags=tags)
    else:
        image = Image.fromarray(marked * 255).convert("RGB")
        save(root / "images" / name, image, exif=tag(orientation))
    drawn = marked if way == "stored" else shown(marked, orientation)
    save(root / "masks/a.png", Image.fromarray(drawn))
    x1, y1, x2, y2 = box_of(drawn)
    coco = {
        "images": [{"id": 1, "file_name": name, "height": len(drawn), "width": len(drawn[0])}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}],
        "categories": [{"id": 1, "name": "thing"}],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    (root / "list.csv").write_text(
        f"path,mask,xmin,ymin,xmax,ymax\nimages/{name},masks/a.png,{x1},{y1},{x2},{y2}"
    )
    return shown(marked, orientation)


def assert_on_it(sample, marked):
    assert np.array_equal(sample["image"][0] > 127, marked)
    if "mask" in sample:
        assert np.array_equal(sample["mask"], marked)
    if "boxes" in sample:
        assert sample["boxes"].tolist() == [box_of(marked)]


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif", "bands"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [(32, 48), (32, 32)], ids=["oblong", "square"])
def test_one_rule_for_masks_and_boxes(tmp_path, kind, way, size):
    for orientation in range(1, 9):
        root = tmp_path / str(orientation)
        marked = write(root, orientation, way, kind, size)
        sizes_tell = orientation == 1 or (orientation >= 5 and size[0] != size[1])
        for source, options in (("images", {"masks": root / "masks"}), ("coco.json", {})):
            if not sizes_tell:
                with pytest.raises(fmtbench.SourceError, match=ADVICE):
                    fmtbench.open(root / source, **options)
                options["drawn_on"] = way
            dataset = fmtbench.open(root / source, **options)
            assert_on_it(dataset[0], marked)
            assert {f.shape[:2] for f in dataset.fields.values() if f.picture} == {marked.shape}


@pytest.mark.parametrize("encoding", ["original", "raw"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_the_advice_works_in_every_command(cli, tmp_path, encoding, orientation):
    marked, out = write(tmp_path, orientation, "stored", "jpg"), tmp_path / "out"
    source = tmp_path / "list.csv"
    for command in (
        ["inspect", source],
        ["convert", source, out, "--format", "lmdb", "--encoding", encoding, "--on-error", "skip"],
        ["verify", out, "--source", source],
        ["run", source, "--dry-run"],
    ):
        refused = cli(*command)
        assert refused.status and "--drawn-on stored" in " ".join(refused.err.split())
        assert cli(*command, "--drawn-on", "stored").status == 0
    assert cli("verify", out, "--source", source, "--drawn-on", "upright").status
    assert_on_it(fmtbench.open(out / "lmdb")[0], marked)
    fmtbench.convert(out / "lmdb", tmp_path / "again", formats="hdf5", workers=1)
    assert_on_it(fmtbench.open(tmp_path / "again/hdf5")[0], marked)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_mask_with_the_orientation_of_its_image_leaves_no_doubt(tmp_path, suffix):
    marked = write(tmp_path, 3, "stored", "jpg")
    save(tmp_path / f"own/a.{suffix}", Image.open(tmp_path / "masks/a.png"), exif=tag(3))
    assert_on_it(fmtbench.open(tmp_path / "images", masks=tmp_path / "own")[0], marked)


def test_a_mask_that_needs_no_turn_keeps_its_file(tmp_path):
    write(tmp_path, 6, "upright")
    Image.open(tmp_path / "masks/a.png").save(tmp_path / "masks/a.png", compress_level=0)
    fmtbench.convert(tmp_path / "images", tmp_path, masks=tmp_path / "masks", formats="lmdb")
    [stored] = fmtbench.open(tmp_path / "lmdb").read(np.array([0]))["mask"]
    assert stored == (tmp_path / "masks/a.png").read_bytes()


def test_boxes_that_do_not_fit_the_stated_size_are_a_doubt(tmp_path):
    marked = write(tmp_path, 6, "upright", box=(36, 0, 48, 8))
    coco = json.loads((tmp_path / "coco.json").read_text())
    coco["images"][0] |= {"height": 32, "width": 48}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    with pytest.raises(fmtbench.SourceError, match=ADVICE):
        fmtbench.open(tmp_path / "coco.json")
    assert_on_it(fmtbench.open(tmp_path / "coco.json", drawn_on="upright")[0], marked)


@pytest.mark.parametrize("orientation", [2, 8])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("holder", ["files", "decoded", "parquet", "parquet of arrays"])
def test_python_datasets_and_other_tools_follow_the_rule(tmp_path, holder, way, orientation):
    marked = write(tmp_path, orientation, way)
    image, mask = ((tmp_path / name).read_bytes() for name in ("images/a.png", "masks/a.png"))
    ids = np.asarray(Image.open(io.BytesIO(mask)))
    source = [{"image": image, "mask": mask, "boxes": np.array([box_of(ids)])}]
    if holder == "decoded":
        source[0] |= {"image": Image.open(io.BytesIO(image)).convert("RGB"), "mask": ids}
    elif holder != "files":
        columns = {"image": [image], "mask": [mask if holder == "parquet" else ids.tolist()]}
        columns |= {n: [v] for n, v in zip(("x1", "y1", "x2", "y2"), box_of(ids), strict=True)}
        parquet.write_table(pa.table(columns), source := tmp_path / "a.parquet", compression="none")
    with pytest.raises(fmtbench.SourceError, match=ADVICE):
        fmtbench.convert(source, tmp_path / "out", formats="hdf5", workers=1)
    fmtbench.convert(source, tmp_path / "out", formats="hdf5", workers=1, drawn_on=way)
    sample = fmtbench.open(tmp_path / "out/hdf5")[0]
    assert [*sample] == ["image", "mask", "boxes"]
    assert_on_it(sample, marked)


@pytest.mark.parametrize("axes", ["LAS", "RPI", "ARS", "SLP"])
def test_a_nifti_mask_is_paired_by_its_affine(tmp_path, axes):
    volume = np.random.default_rng(0).integers(0, 9, (4, 5, 6), dtype=np.int16)
    image = nibabel.Nifti1Image(volume, nibabel.affines.from_matvec(np.diag([1, 2, 3]), [7, 8, 9]))
    mask = image.as_reoriented(
        nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", axes)))
    )
    for folder, each in (("images", image), ("masks", mask)):
        (tmp_path / folder).mkdir()
        nibabel.save(each, tmp_path / folder / "a.nii.gz")
    for mode in (None, "bands"):
        options = {"masks": tmp_path / "masks", "mode": mode}
        out = tmp_path / str(mode)
        fmtbench.convert(tmp_path / "images", out, formats="hdf5", workers=1, **options)
        for dataset in (fmtbench.open(tmp_path / "images", **options), fmtbench.open(out / "hdf5")):
            assert torch.equal(dataset[0]["mask"], dataset[0]["image"])


def test_a_nifti_mask_with_a_made_up_affine_is_a_doubt(tmp_path):
    volume = np.random.default_rng(0).integers(0, 9, (4, 5, 6), dtype=np.int16)
    for folder, affine in (("images", np.diag([-1, 1, 1, 1])), ("masks", np.eye(4))):
        (tmp_path / folder).mkdir()
        nibabel.save(nibabel.Nifti1Image(volume, affine), tmp_path / folder / "a.nii")
    with pytest.raises(fmtbench.SourceError, match=ADVICE):
        fmtbench.open(tmp_path / "images", masks=tmp_path / "masks")
    for way, expected in zip(WAYS, (volume, volume[::-1]), strict=True):
        [sample] = fmtbench.open(tmp_path / "images", masks=tmp_path / "masks", drawn_on=way)
        assert np.array_equal(sample["mask"], expected)


def sides(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


FITS = st.sampled_from(["stretch", "crop", "pad"])
STEPS = st.one_of(
    st.builds(transforms.RandomHorizontalFlip),
    st.builds(transforms.RandomVerticalFlip),
    st.builds(transforms.CenterCrop, sides(24, 64)),
    st.builds(transforms.Resize, sides(24, 64), fit=FITS),
    st.builds(transforms.RandomResizedCrop, sides(24, 64), scale=st.just((0.4, 1.0))),
)


@settings(max_examples=60)
@given(
    orientation=st.integers(1, 8),
    way=st.sampled_from(WAYS),
    kind=st.sampled_from(["jpg", "png", "tif"]),
    size=sides(48, 80),
    corner=sides(0, 24),
    stored=st.one_of(
        st.just({}),
        st.fixed_dictionaries({"size": sides(32, 64), "fit": FITS}),
        st.fixed_dictionaries({"size": st.integers(32, 64), "fit": st.just("shorter")}),
    ),
    encoding=st.sampled_from([None, "original", "raw"]),
    steps=st.lists(STEPS, max_size=3),
    seed=st.integers(0, 99),
)
def test_a_mask_and_a_box_stay_on_their_object(
    orientation, way, kind, size, corner, stored, encoding, steps, seed
):
    with tempfile.TemporaryDirectory() as folder:
        root, options = Path(folder), stored | {"drawn_on": way}
        write(root, orientation, way, kind, size, (*corner, corner[0] + 22, corner[1] + 18))
        dataset = fmtbench.open(root / "list.csv", **options)
        if encoding:
            options |= {"encoding": encoding, "formats": "pickle", "workers": 0}
            fmtbench.convert(root / "list.csv", root / "out", **options)
            dataset = fmtbench.open(root / "out/pickle")
        [batch] = fmtbench.Loader(dataset, 1, transform=steps, seed=seed, workers=0, device="cpu")
    image, mask, boxes = batch["image"][0, 0], batch["mask"][0], batch["boxes"][0]
    # Resizing blurs the object's edge, and rounds that of the mask.
    rows, columns = np.indices(image.shape) + 0.5
    x1, y1, x2, y2 = boxes[0].tolist() if len(boxes) else [-99] * 4
    depth = np.min([columns - x1, x2 - columns, rows - y1, y2 - rows], axis=0)
    for marked in (image.numpy() > 127, mask.numpy() == 1):
        assert marked[depth > 3].all()
        assert not marked[depth < -3].any()
