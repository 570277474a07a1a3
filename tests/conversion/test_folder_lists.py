"""The lists and annotations in a copy. Images of 48x64 become 24x32, or are stretched to 24x16."""

import json
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import make_coco, picture, save, snapshot
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fmtbench
from fmtbench.conversion.folder import run_lengths
from fmtbench.conversion.folder.excerpt import excerpt
from fmtbench.sources.options import SourceOptions

HALF, STRETCH = {"size": 24, "fit": "shorter"}, {"size": "24x16"}


@pytest.fixture
def source(tmp_path):
    for name in ("a", "b"):
        save(tmp_path / f"set/images/{name}.jpg", picture(0, 48, 64))
    return tmp_path / "set"


def copied(source, name, content, how=HALF, **options):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with ThreadPoolExecutor(1) as pool:  # It starts sooner than a worker process.
        fmtbench.convert(
            source, source.parent / "out", formats="folder", executor=pool, **how, **options
        )
    data = (source.parent / "out/folder" / name).read_bytes()
    return data if isinstance(content, bytes) else data.decode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", "id,label,age,fold,height,weight\r\na,3,71,4,180,75\r\nb,2,33,0,165,60\r\n"),
        ("train.csv", "file,width,height\nimages/a.jpg,3.5,12\n"),
        ("train.txt", "images/a.jpg 17\nimages/b.jpg 999\n"),
        ("shares.csv", "file,x,y,w,h\na.jpg,0.5,0.5,0.25,1\n"),
        ("labels/a.txt", "15 0.5 0.5 0.25 0.25 0.5 0.5 2\n"),
        ("images/a.txt", "3 dogs at 10:30 on 2020-05-06, aged 4, 5 and 7"),
        ("images/a.txt", "a clock with the numbers 3, 6, 9, 12 on it"),
        ("classes.json", '{"0":  ["n01", "tench"], "top": "x"}'),
        ("latin.csv", b"file;name\na.jpg;caf\xe9\n"),
        ("data.yaml", "train: ../train/images\nnames: [a]\n"),
        ("other.csv", "file,xmin,ymin,xmax,ymax\nnot-here.jpg,10,10,20,20\n"),
    ],
)
def test_what_needs_no_change_is_copied_byte_for_byte(source, name, content):
    assert copied(source, name, content, STRETCH) == content


@pytest.mark.parametrize(
    ("header", "before", "after"),
    [
        (
            "file,xmin,xmax,ymin,ymax,note",
            'a.jpg,8,40,8,40,"1, ""2"""',
            'a.jpg,2,10,4,20,"1, ""2"""',
        ),
        (
            "filename,width,height,class,xmin,ymin,xmax,ymax",
            "a.jpg,64,48,7,8,8,9,9",
            "a.jpg,16,24,7,2,4,3,5",
        ),
        ("image_id,x,y,width,height,area", "a,10.0,10.0,54.0,6.0,324.0", "a,2.5,5.0,13.5,3.0,40.5"),
        ("image_id,x,y,w,h", "a,6,7,58,41", "a,2,4,14,20"),
        (
            "image_id,width,height,bbox",
            'a,64,48,"[8.0, 8.0, 6.0, 6.0]"',
            'a,16,24,"[2.0, 4.0, 1.5, 3.0]"',
        ),
        ("file;x1;y1;x2;y2", "a.jpg;8,4;8,4;40,0;40,0", "a.jpg;2,1;4,2;10,0;20,0"),
        ("name part_0_x part_0_y part_1_x part_1_y", "a.jpg  8 8 -1 -1", "a.jpg  2 4 -1 -1"),
        ("file,x_center,y_center,w,h", "a.jpg,8,8,4,4", "a.jpg,2,4,1,2"),
        ("file,xmin,ymin,xmax,ymax\nb.jpg,,,,", "a.jpg,8,8,16,16", "a.jpg,2,4,4,8"),
        ("Filename;Width;Height;Roi.X1;Roi.Y1;Id", "a.jpg;64;48;8;8;8", "a.jpg;16;24;2;4;8"),
        ("file,width,height,age", "a.jpg,64,48,64", "a.jpg,16,24,64"),
    ],
)
def test_cells_in_pixels_follow_and_no_other_byte_changes(source, header, before, after):
    text = f"\ufeff{header}\r\n{{}}\r\n"
    assert copied(source, "t.csv", text.format(before), STRETCH) == text.format(after)


def test_a_table_with_no_header_or_in_utf16(source):
    data = "a.jpg,8,8,40,40,cat\n".encode("utf-16")
    found = copied(source, "t.csv", data, columns="boxes:boxes")
    assert found == "a.jpg,4,4,20,20,cat\n".encode("utf-16")


@pytest.mark.parametrize(
    ("name", "content", "how"),
    [
        ("t.csv", "a.jpg,8,8,40,40,cat\n", HALF),
        ("t.csv", "file,x,y\na.jpg,8,8\n", HALF),
        ("t.csv", "file,age_x,fold_x,age_y,fold_y\na.jpg,8,3,8,3\n", HALF),
        ("t.csv", "file,pos_x,pos_y,pos_z\na.jpg,8,8,8\n", HALF),
        ("t.csv", "ImageId,EncodedPixels\na.jpg,3 5 70 5\n", HALF),
        ("t.csv", "n,xmin,ymin,xmax,ymax\n7,8,8,40,40\n", HALF),
        ("t.csv", "file,width,height,xmin,ymin,xmax,ymax\na.jpg,640,480,8,8,40,40\n", HALF),
        ("t.csv", "file,xmin,ymin,xmax,ymax\na.jpg,8,8,40,40\n", {"size": 24, "fit": "crop"}),
        ("labels/a.txt", "0 0.5 0.5 0.25 0.25\n", {"size": 24, "fit": "pad"}),
        ("labels/a.txt", "Car 0.00 0 -1.58 8.0 8.0 40.0 40.0 1.65 1.67\n", HALF),
        ("images/a.json", '{"shapes": [{"points": [[8, 8], [9, 9]]}], "imagePath": "a.jpg"}', HALF),
        (
            "cvat.xml",
            '<annotations><image name="a.jpg"><box xtl="18"/></image></annotations>',
            HALF,
        ),
        (
            "a.xml",
            "<annotation><object><robndbox><cx>18</cx></robndbox></object></annotation>",
            HALF,
        ),
        ("a.xml", "<annotation><size><width>9</width><height>9</height></size></annotation>", HALF),
        ("broken.json", '{"images": [', HALF),
    ],
)
def test_what_cannot_be_kept_true_is_refused_by_name(source, name, content, how):
    with pytest.raises(fmtbench.SourceError, match=f"Cannot keep .*{name} true .* --as-is {name}"):
        copied(source, name, content, how)
    assert not (source.parent / "out").exists()
    assert copied(source, name, content, how, as_is=name) == content


def test_a_list_follows_the_images_of_its_own_split(source):
    (
        save(source / "train/1.jpg", picture(0, 48, 64)),
        save(source / "test/1.jpg", picture(0, 96, 96)),
    )
    rows = "file,xmin,ymin,xmax,ymax\n1.jpg,{}\n"
    (source / "test.csv").write_text(rows.format("8,8,40,40"))
    assert copied(source, "train.csv", rows.format("8,8,40,40")) == rows.format("4,4,20,20")
    assert (source.parent / "out/folder/test.csv").read_text() == rows.format("2,2,10,10")
    with pytest.raises(fmtbench.SourceError, match=r"could be test/1\.jpg or train/1\.jpg"):
        copied(source, "boxes.csv", rows.format("8,8,40,40"), overwrite=True)


def test_absolute_paths_lead_into_the_copy(source):
    copy, alias = source.parent / "out/folder", source.parent / "alias"
    alias.symlink_to(source)
    rows = "{0}/images/a.jpg,0\n{1}/images/b.jpg,1\n" + f"{source}2/c.jpg,2\n"
    (source / "t.jsonl").write_text(json.dumps({"f": f"{source}/images/a.jpg"}).replace("/", r"\/"))
    (source / "data.yaml").write_text(f"path: {source}\n")
    assert copied(source, "t.csv", rows.format(source, alias)) == rows.format(copy, copy)
    assert json.loads((copy / "t.jsonl").read_text()) == {"f": f"{copy}/images/a.jpg"}
    assert (copy / "data.yaml").read_text() == f"path: {copy}\n"


@pytest.mark.parametrize("path", ["../outside.jpg", "set/images/a.jpg", "../set/images/a.jpg"])
def test_a_path_that_would_miss_the_copy_is_refused(source, path):
    save(source.parent / "outside.jpg", picture(0))
    with pytest.raises(fmtbench.SourceError, match="outside the source"):
        copied(source, "t.csv", f"file,label\nimages/b.jpg,0\n{path},1\n")


def test_a_list_as_the_source_brings_the_files_that_it_names(source, cli):
    (source / "lists").mkdir()
    (source / "lists/t.csv").write_text("file,colour,kind\n../images/a.jpg,red,cat\n")
    (source / "lists/secret.txt").write_text("not named")
    done = cli("convert", source / "lists/t.csv", source / "out", "--format", "folder", "--size", 8)
    copy = source / "out/folder"
    assert f"use {copy / 'lists/t.csv'}." in done.out
    files = sorted(str(path.relative_to(copy)) for path in copy.rglob("*.*"))
    assert files == ["images/a.jpg", "lists/t.csv"]
    assert cli("verify", copy, "--source", source / "lists/t.csv").status == 0


def test_voc_keeps_whole_numbers_and_all_else(source):
    text = (
        '<?xml version="1.0"?>\n<annotation verified="yes">\n\t<filename>old.jpg</filename>\n'
        "<size><width>{}</width><height>{}</height><depth>3</depth></size><object><name>\xe9</name>"
        "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        "<point><x>{}</x><y>{}</y></point></object></annotation>\n"
    )
    found = copied(source, "xml/a.xml", text.format(64, 48, 1, 47, 40, 48, 8, 8), STRETCH)
    assert found == text.format(16, 24, 1, 23, 10, 24, 2, 4)
    assert ElementTree.XML(found).findtext("object/name") == "\xe9"


def test_coco_follows_in_every_part(source):
    image = {"id": 5, "file_name": "a.jpg", "width": 64, "height": 48}
    mask = {"size": [48, 64], "counts": [48 * 8, 48 * 16, 48 * 40]}
    before = [
        {"bbox": [8, 8, 6, 6], "area": 32, "segmentation": [[8, 8, 14, 8, 14, 14]]},
        {"bbox": [8, 0, 16, 48], "area": 768, "segmentation": mask, "iscrowd": 1},
        {"keypoints": [8, 8, 2, 0, 0, 0], "num_keypoints": 1, "attributes": {"age": 40}},
        {"segments_info": [{"id": 900, "bbox": [8, 8, 6, 6], "area": 32}]},
    ]
    after = [
        {"bbox": [2, 4, 1.5, 3], "area": 4, "segmentation": [[2, 4, 3.5, 4, 3.5, 7]]},
        {
            "bbox": [2, 0, 4, 24],
            "area": 96,
            "segmentation": {"size": [24, 16], "counts": [48, 96, 240]},
            "iscrowd": 1,
        },
        {"keypoints": [2, 4, 2, 0, 0, 0], "num_keypoints": 1, "attributes": {"age": 40}},
        {"segments_info": [{"id": 900, "bbox": [2, 4, 1.5, 3], "area": 4}]},
    ]

    def document(image, annotations):
        own = [each | {"id": 70 + n, "image_id": 5} for n, each in enumerate(annotations)]
        return {"info": {"year": 2020}, "images": [image], "annotations": own}

    found = copied(source, "annotations/x.json", json.dumps(document(image, before)), STRETCH)
    assert json.loads(found) == document(image | {"width": 16, "height": 24}, after)


def test_json_lines_and_sizes_beside_an_image_follow(source):
    line = {
        "file_name": "images/a.jpg",
        "objects": {"bbox": [[8, 8, 6, 6]], "area": [36], "id": [9]},
    }
    (source / "images/b.json").write_text('{"width": 64, "height": 48, "original_width": 640}')
    found = json.loads(copied(source, "metadata.jsonl", json.dumps(line) + "\n"))
    assert found["objects"] == {"bbox": [[4, 4, 3, 3]], "area": [9], "id": [9]}
    beside = json.loads((source.parent / "out/folder/images/b.json").read_text())
    assert beside == {"width": 32, "height": 24, "original_width": 640}


@pytest.mark.parametrize("upright", [False, True])
def test_boxes_on_a_turned_image_are_those_of_any_other_format(tmp_path, upright):
    exif = Image.Exif()
    exif[0x112] = 6
    path = make_coco(tmp_path / "coco", [[(2, 4, 20, 12)]], exif=exif)
    document = json.loads(path.read_text())
    document["images"][0] |= {"width": 24, "height": 32} if upright else {}
    path.write_text(json.dumps(document))
    options = {"size": 16, "workers": 1, "drawn_on": None if upright else "stored"}
    result = fmtbench.convert(path, tmp_path, formats="folder,hdf5", **options)
    ours = fmtbench.open(result.copied[str(path)], drawn_on="upright" if upright else "stored")
    assert torch.allclose(ours[0]["boxes"], fmtbench.open(tmp_path / "hdf5")[0]["boxes"], atol=0.01)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=12))
def test_runs_come_back_from_their_text(runs):
    assert run_lengths._parsed(run_lengths._spelled(runs)) == runs
    mask = np.repeat(np.arange(len(runs)) % 2, runs)
    if len(mask):
        assert run_lengths.resized(runs, (len(mask), 1), (len(mask), 2))[1:] == (
            mask.sum(),
            2 * mask.sum(),
        )


def test_an_excerpt_has_some_images_and_the_rows_that_name_them(source, tmp_path):
    coco = make_coco(source, [[(1, 1, 5, 5)]] * 2)
    for name in ("a", "b"):
        save(source / f"masks/{name}_mask.png", picture(0))
        (source / f"images/{name}.txt").write_text(name)
    (source / "t.csv").write_text('n,id,note\n0,a,"two\nlines"\n1,b,x\n')
    (source / "t.jsonl").write_text('{"f": "images/a.jpg"}\n{"f": "images/b.jpg"}\n')
    kept, dropped = (
        [source / name for name in own]
        for own in (["images/b.jpg", "val2017/1.png"], ["images/a.jpg"])
    )
    copy = excerpt(source, SourceOptions(), kept, dropped, tmp_path / "some")[str(source)]
    found = snapshot(copy)
    assert found.pop("t.csv") == b"n,id,note\n1,b,x\n"
    assert found.pop("t.jsonl") == b'{"f": "images/b.jpg"}\n'
    name = str(coco.relative_to(source))
    assert {*found} - {name} == {
        "images/b.jpg",
        "images/b.txt",
        "masks/b_mask.png",
        "val2017/1.png",
    }
    assert fmtbench.open(copy / name).keys == ["1.png"]
