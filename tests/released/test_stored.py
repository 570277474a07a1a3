"""What the released code stored opens whole."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import stored
from helpers import readers_of
from PIL import Image
from stored import COUNT, FIRST, SECOND

import fmtbench
from fmtbench.conversion.verify import damage_in

pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")
RELEASES = [FIRST, SECOND]
DATASETS = [(release, name) for release in RELEASES for name in stored.conversions(release)]
# Their samples or their order are others now, so their epoch starts again.
REORDERED = {"a split", "ranks in order"}


@pytest.fixture
def unpacked(release, tmp_path, monkeypatch):
    shutil.unpack_archive(stored.FIXTURES / f"stored-{release}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fmtbench.core.processes.can_fork", lambda: False)  # For speed alone.


def assert_as_put_in(sample, key, options):
    number = int(Path(key).stem)
    expected, image = stored.values_of(number), sample.pop("image").numpy()
    height, width = np.broadcast_to(options.get("size", (16, 20)), 2).tolist()
    if options.get("mode") == "bands":
        np.testing.assert_array_equal(image, expected["bands"], strict=True)
    else:
        with Image.open(Path("photos", stored.key_of(number))) as file:
            file = file.convert("L" if options.get("mode") == "gray" else "RGB")
            pixels = np.atleast_3d(file.resize((width, height), Image.Resampling.BILINEAR))
        # Resizing and JPEG are near to Pillow's pixels, and two pictures differ by far more.
        slack = 12 * (options.get("encoding") == "jpeg") + 2 * ("size" in options)
        assert np.abs(image.transpose(1, 2, 0) - pixels.astype(int)).mean() <= slack
    expected["boxes"] = np.multiply(expected["boxes"], [width / 20, height / 16] * 2)
    for name, value in sample.items():
        if name == "text":
            assert value == expected[name]
        else:
            np.testing.assert_allclose(np.squeeze(value), np.squeeze(expected[name]), rtol=1e-6)


@pytest.mark.parametrize(("release", "name"), DATASETS)
def test_datasets_open_and_grow(cli, unpacked, release, name):
    source, reading, options = stored.conversions(release)[name]
    out, keys = Path("written", name), json.loads(Path("keys.json").read_text())[name]
    fields = {"masks": {"label", "mask"}, "list": {"label", "values"}, "text": {"text"}}
    fields = {"boxes", "labels"} if "boxes" in name else fields.get(name, {"label"})

    def check(count):
        for folder in out.iterdir():
            assert damage_in(folder) == []
            for reader in readers_of(folder.name):
                with fmtbench.open(folder, reader) as dataset:
                    assert [*dataset.keys][:COUNT] == keys
                    assert sorted(int(Path(key).stem) for key in dataset.keys) == [*range(count)]
                    assert dataset.classes == ([] if name == "text" else stored.CLASSES)
                    assert {*dataset.fields} == {"image", *fields}
                    for key, sample in zip(dataset.keys, dataset, strict=True):
                        assert_as_put_in(sample, key, options)
        flags = [f"--{flag}={value}" for flag, value in reading.items()]
        assert cli("verify", out, "--source", source, *flags).status == 0

    check(COUNT)
    stored.write_sources(COUNT + 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no record of its columns' headings")
        counts = [fmtbench.convert(source, out, append=True, **reading).count for _ in range(2)]
    assert counts == [2, 0]
    check(COUNT + 2)


@pytest.mark.parametrize("release", RELEASES)
def test_a_dataset_with_no_digests_neither_drops_nor_doubles(unpacked):
    def append(*sources):
        return fmtbench.convert(sources, "written/files", formats="hdf5", append=True).count

    early = fmtbench.open("written/files/hdf5")
    for number in range(3):
        (path := Path("feb", stored.key_of(number))).parent.mkdir(parents=True)
        Image.new("RGB", (20, 16), (number, 0, 0)).save(path)
    with pytest.raises(fmtbench.SourceError, match=r"'ant/00\.png' .* differs.*give that one too"):
        append("feb")
    assert [append("feb", "photos"), append("feb"), append("photos")] == [3, 0, 0]
    assert append(shutil.make_archive("packed", "zip", "photos")) == 0
    assert sum(map(len, fmtbench.split(early, [0.5, 0.5]))) == COUNT


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, n) for r in RELEASES for n in stored.LOADERS if r != FIRST or "DataLoader" not in n],
)
def test_saved_state_resumes_or_starts_its_epoch_again(unpacked, name):
    saved, loader = json.loads(Path("states.json").read_text())[name], stored.LOADERS[name]()
    assert saved["state"]["version"] == 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader.load_state_dict(saved["state"])
    restarts = any("starts again" in str(each.message) for each in caught)
    assert restarts == (name in REORDERED)
    if restarts:
        (fresh := stored.LOADERS[name]()).set_epoch(saved["state"]["epoch"])
    assert stored.indices_of(loader) == (stored.indices_of(fresh) if restarts else saved["left"])


@pytest.mark.parametrize(("release", "version"), [(FIRST, 1), (SECOND, 2)])
def test_results_open(cli, unpacked, version):
    assert json.loads(Path("results.json").read_text())["version"] == version
    result = cli("report", "results.json")
    assert (result.status, "What to use" in result.out, "hdf5" in result.out) == (0, True, True)
