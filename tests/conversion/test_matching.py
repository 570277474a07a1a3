"""An append adds what is new, or refuses it by name, and adds nothing twice."""

import json
import random
import shutil
from collections import Counter
from unicodedata import normalize

import numpy as np
import pytest
from helpers import picture, save, snapshot

import fmtbench

NAMES = [f"{name}/{number}.png" for name in ("ant", "bee") for number in range(2)]


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fmtbench.core.processes.can_fork", lambda: False)  # For speed alone.


@pytest.fixture
def folder(tmp_path):
    """Makes one whose images are each of one gray, from `first` on."""

    def make(name, first, names=NAMES):
        for gray, key in enumerate(names, first):
            save(tmp_path / name / key, picture(0, 4, 4).point(lambda _, gray=gray: gray))
        return tmp_path / name

    return make


def append(source, **options):
    return fmtbench.convert(source, "out", formats="hdf5", append=True, workers=1, **options).count


def samples():
    with fmtbench.open("out/hdf5") as dataset:
        return [*dataset]


def grays():
    return sorted(int(sample["image"][0, 0, 0]) for sample in samples())


def listed(path, *lines):
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("size", [None, 2])
def test_the_same_names_with_other_pixels_are_added_once(cli, folder, size):
    jan, feb = folder("jan", 0), folder("feb", 4)
    assert [append(each, size=size) for each in (jan, feb, feb, jan, [feb, jan])] == [4, 4, 0, 0, 0]
    assert grays() == [*range(8)]
    assert cli("verify", "out", "--source", jan, "--source", feb).status == 0


def test_python_datasets_go_by_their_content():
    items = [(np.full((3, 4, 4), gray, np.uint8), gray % 2) for gray in range(12)]
    sources = (items[:4], items[4:8], items[:8], items[::-1], items[3:5])
    assert ([*map(append, sources)], grays()) == ([4, 4, 0, 4, 0], [*range(12)])


@pytest.mark.parametrize("only_new", [False, True])
def test_a_new_caption_of_a_known_image(folder, tmp_path, only_new):
    def captions(name, *texts):
        rows = ({"file_name": "jan/ant/0.png", "text": text} for text in texts)
        return listed(tmp_path / name, *map(json.dumps, rows))

    folder("jan", 0)
    append(captions("a.jsonl", "one", "two"))
    more = captions("b.jsonl", "three") if only_new else captions("a.jsonl", "three", "one", "two")
    assert (append(more), append(more)) == (1, 0)
    assert [sample["text"] for sample in samples()] == ["one", "two", "three"]


@pytest.mark.parametrize("moved", [False, True])
def test_an_edited_file_is_refused_by_name_and_added_once_renamed(folder, tmp_path, moved):
    append(jan := folder("jan", 0))
    edited, before = jan.rename(tmp_path / "moved") if moved else jan, snapshot("out")
    folder(edited.name, 9, ["bee/1.png"])
    with pytest.raises(fmtbench.SourceError, match=r"'bee/1\.png' of .* differs .*rename the file"):
        append(edited)
    assert snapshot("out") == before
    (edited / "bee/1.png").rename(edited / "bee/1b.png")
    assert (append(edited), grays()) == (1, [0, 1, 2, 3, 9])


def test_a_source_that_looks_like_an_edited_one_is_added_beside_the_earlier(cli, folder):
    append(jan := folder("jan", 0))
    shutil.copy(jan / "ant/0.png", (feb := folder("feb", 4)) / "ant/0.png")
    with pytest.raises(fmtbench.SourceError, match=r"So do 2 more.*give that one too"):
        append(feb)
    assert [append([feb, jan]), append(feb), append(jan)] == [4, 0, 0]
    assert grays() == [0, 0, 1, 2, 3, 5, 6, 7]
    assert cli("verify", "out", "--source", jan, "--source", feb).status == 0


def test_a_refusal_in_one_split_leaves_all_as_they_were(folder):
    folder("in/train", 0)
    folder("in/val", 4)
    append("in")
    before = snapshot("out")
    folder("in/train", 8, ["ant/new.png"])
    folder("in/val", 9, ["ant/0.png"])
    with pytest.raises(fmtbench.SourceError, match=r"'ant/0\.png' of .*val differs"):
        append("in")
    assert snapshot("out") == before


def test_a_changed_label_is_refused_by_name(folder, tmp_path):
    folder("jan", 0)
    append(listed(tmp_path / "a.csv", "path,label", "jan/ant/0.png,ant", "jan/bee/0.png,bee"))
    with pytest.raises(fmtbench.SourceError, match=r"'jan/bee/0\.png' of .* differs"):
        append(listed(tmp_path / "a.csv", "path,label", "jan/ant/0.png,ant", "jan/bee/0.png,ant"))


@pytest.mark.parametrize("seed", range(4))
def test_sources_that_grow_and_are_merged_in_any_order(cli, folder, seed):
    rng, sizes, expected = random.Random(seed), Counter(), set()
    places = {"2023": 0, "2024": 20, "more/2025": 40}
    for _ in range(5):
        chosen = rng.sample([*places], rng.randint(1, 3))
        sizes.update({name: rng.randint(0 if sizes[name] else 2, 2) for name in chosen})
        names = [f"{('ant', 'bee')[number % 2]}/{number}.png" for number in range(12)]
        append([folder(name, places[name], names[: sizes[name]]) for name in chosen])
        expected |= {places[name] + n for name in chosen for n in range(sizes[name])}
        assert grays() == sorted(expected)
    assert cli("verify", "out", *(f"--source={name}" for name in sizes)).status == 0


def test_a_file_that_left_one_source_does_not_block_its_namesake_in_another(folder):
    append(jan := folder("jan", 0))
    (jan / "bee/1.png").unlink()
    assert (append([jan, folder("feb", 4)]), grays()) == (4, [*range(8)])


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_may_be_spelled_either_way(cli, folder, forms):
    names = ["café/é.png", "thé/ü.png", "thé/ñ.png"]
    append(folder("one", 0, [normalize(forms[0], name) for name in names[:2]]))
    assert append(folder("two", 0, [normalize(forms[1], name) for name in names])) == 1
    assert [int(sample["label"]) for sample in samples()] == [0, 1, 1]
    assert cli("verify", "out", "--source", "two").status == 0


@pytest.mark.parametrize("size", [None, 2])
def test_one_folder_by_any_route(folder, tmp_path, size):
    append(jan := folder("jan", 0), size=size)
    fmtbench.convert(jan, "other", formats="lmdb")
    (tmp_path / "link").symlink_to(jan)
    routes = [
        shutil.make_archive("inside", "zip", jan),
        shutil.make_archive("around", "gztar", tmp_path, "jan"),
        shutil.copytree(jan, tmp_path / "moved/away"),
        listed(tmp_path / "a.csv", "path,label", *(f"jan/{n},{n[:3]}" for n in NAMES)),
        listed(tmp_path / "b.csv", "path,label", *(f"{jan / n},{n[:3]}" for n in NAMES[::-1])),
        "link",
        "other/lmdb",
        fmtbench.open(jan),
        *[fmtbench.ImageFolder(jan)] * bool(size),  # It gives pixels, and not files.
    ]
    assert [*map(append, routes)] == [0] * len(routes)


def test_renamed_files_are_not_added_again(folder, tmp_path):
    append(jan := folder("jan", 0))
    for name in NAMES:
        (jan / name).rename(jan / name.replace("/", "/new-"))
    assert append(jan) == 0
    (jan / "ant/new-0.png").rename(jan / "ant/0.png")
    assert append(shutil.move(jan, tmp_path / "moved")) == 0


def test_identical_twins_are_each_kept_once(folder):
    jan = folder("jan", 0)
    shutil.copy(jan / "ant/0.png", jan / "ant/twin.png")
    assert [append(jan), append(jan)] == [5, 0]
    shutil.copy(jan / "ant/0.png", jan / "ant/a-third.png")
    assert [append(jan), append(jan)] == [1, 0]
    assert "ant/a-third.png" in fmtbench.open("out/hdf5").keys


def join(how, first, second, **options):
    for source in [[first, second]] if how == "merge" else [first, second, [second, first]]:
        append(source, **options)


@pytest.mark.parametrize("how", ["append", "merge"])
def test_numbers_are_matched_by_their_headings(cli, folder, tmp_path, how):
    folder("jan", 0)
    first = listed(tmp_path / "a.csv", "path,label,x,y", "jan/ant/0.png,ant,1.5,2.5")
    second = listed(tmp_path / "b.csv", "y,path,x,label", "4.5,jan/bee/0.png,3.5,bee")
    join(how, first, second)
    assert [sample["values"].tolist() for sample in samples()] == [[1.5, 2.5], [3.5, 4.5]]
    assert cli("verify", "out", "--source", second, "--source", first).status == 0
    with pytest.raises(fmtbench.SourceError, match="columns x, z"):
        append(listed(tmp_path / "c.csv", "path,label,x,z", "jan/ant/1.png,ant,1.5,2.5"))


@pytest.mark.parametrize("how", ["append", "merge"])
def test_images_are_matched_by_their_headings(folder, tmp_path, how):
    folder("jan", 0)
    first = listed(tmp_path / "a.csv", "left,right,label", "jan/ant/0.png,jan/ant/1.png,0")
    second = listed(tmp_path / "b.csv", "right,left,label", "jan/bee/1.png,jan/bee/0.png,1")
    join(how, first, second)
    pairs = [[int(v[0, 0, 0]) for v in sample.values() if np.ndim(v) == 3] for sample in samples()]
    assert pairs == [[0, 1], [2, 3]]


def test_columns_that_have_no_headings_to_match_are_announced(folder, tmp_path):
    folder("jan", 0)
    append(listed(tmp_path / "a.csv", "jan/ant/0.png,ant,1.5,2.5", "jan/ant/1.png,ant,1.5,2.5"))
    with pytest.warns(UserWarning, match="taken in their order: .*y, x"):
        append(listed(tmp_path / "b.csv", "path,label,y,x", "jan/bee/0.png,bee,4.5,3.5"))


@pytest.mark.parametrize("how", ["append", "merge"])
def test_a_numeral_is_the_name_of_a_class(folder, tmp_path, how):
    first = folder("jan", 0, ["1/a.png", "2/b.png", "10/c.png"])
    folder("feb", 3, ["d.png", "e.png", "f.png"])
    rows = ("feb/d.png,1", "feb/e.png,10", "feb/f.png,3")
    join(how, first, listed(tmp_path / "a.csv", "path,label", *rows))
    classes = fmtbench.open("out/hdf5").classes
    found = {int(each["image"][0, 0, 0]): classes[each["label"]] for each in samples()}
    assert (len(samples()), found) == (6, dict(enumerate(["1", "2", "10", "1", "10", "3"])))
