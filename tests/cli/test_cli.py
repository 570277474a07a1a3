import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import make_photos, run_python, snapshot

import fmtbench
from fmtbench.cli import app

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def assert_one_message(result, status, *words):
    assert result.status == status
    (message,) = [line for line in result.err.splitlines() if line.startswith("Error")]
    assert all(str(word) in message for word in words), message


@pytest.fixture(params=["convert", "run"])
def attempt(request, cli, tmp_path):
    """Either command, on a source. Neither may leave anything when it fails."""

    def run(source, *options):
        out = [tmp_path / "out"] if request.param == "convert" else ["--out", tmp_path / "out"]
        result = cli(request.param, source, *out, *options)
        assert not (tmp_path / "out").exists()
        return result

    return run


def test_convert(cli, photos, tmp_path):
    result = cli("convert", photos, tmp_path, "--format", "hdf5,zarr", "--size", "8x12")
    assert result.status == 0
    assert "Converted 61 samples (3 classes)" in result.out
    assert "Converting" in result.err
    assert sorted(os.listdir(tmp_path)) == ["hdf5", "zarr"]
    assert fmtbench.open(tmp_path / "zarr")[0]["image"].shape == (3, 8, 12)


def test_quality_trades_bytes_and_the_result_verifies(cli, photos, tmp_path):
    sizes = []
    for quality in (30, 95):
        out = tmp_path / str(quality)
        assert cli("convert", photos, out, "--format", "hdf5", "--quality", quality).status == 0
        assert cli("verify", out, "--source", photos).status == 0
        sizes.append(fmtbench.open(out / "hdf5").manifest.payload)
    assert sizes[0] < 0.8 * sizes[1]
    again = cli("convert", photos, out, "--format", "hdf5", "--quality", 30, "--resume")
    assert again.status == 1


def test_a_missing_folder(attempt, tmp_path):
    assert_one_message(attempt(tmp_path / "absent"), 1, tmp_path / "absent", "does not exist")


def test_an_empty_folder(attempt, tmp_path):
    (tmp_path / "in" / "cats").mkdir(parents=True)
    assert_one_message(attempt(tmp_path / "in"), 1, tmp_path / "in", "no images")


def test_an_unreadable_image(attempt, tmp_path):
    bad = make_photos(tmp_path / "in", 9) / "bee" / "bad.jpg"
    bad.write_text("<html>404</html>")
    assert_one_message(attempt(tmp_path / "in", "--size", 8), 1, bad, "not an image", "remove")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--format", "hdf"), ("'hdf'", "Did you mean 'hdf5'")),
        (("--encoding", "gif"), ("'gif'", "raw, original")),
        (("--quality", "101"), ("1 to 100",)),
        (("--quality", "80", "--encoding", "png"), ("needs the encoding jpeg",)),
        (("--size", "0"), ("out of range",)),
        (("--size", "big"), ("48x64",)),
        (("--fit", "squash"), ("'squash'",)),
    ],
)
def test_wrong_usage(attempt, photos, options, words):
    assert_one_message(attempt(photos, *options), 2, *words)


@pytest.mark.parametrize("storage", ["floppy", "network:dialup", "network:latency=soon"])
def test_an_unknown_storage(cli, photos, storage):
    assert_one_message(
        cli("run", photos, "--storage", storage), 2, storage.split(":")[-1].split("=")[-1]
    )


def test_an_existing_output(cli, photos, converted):
    before = snapshot(converted("raw"))
    assert_one_message(cli("convert", photos, converted("raw")), 1, "already exists", "--overwrite")
    assert snapshot(converted("raw")) == before


def test_a_report_never_replaces_somebodys_file(cli, photos, tmp_path):
    (tmp_path / "report.md").write_text("# My thesis")
    assert_one_message(cli("run", photos, "--out", tmp_path, "--overwrite"), 1, "report.md")
    assert snapshot(tmp_path) == {"report.md": b"# My thesis"}


def test_a_truncated_shard(cli, converted, tmp_path):
    shard = shutil.copytree(converted("raw") / "hdf5", tmp_path / "hdf5") / "shard-00001.h5"
    os.truncate(shard, 5000)
    assert_one_message(cli("run", tmp_path, "--out", tmp_path / "out"), 1, shard, "truncated")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(cli, name):
    result = cli(name, "--help")
    assert result.status == 0
    assert f"  fmtbench {name} " in result.out


def test_help_imports_nothing_heavy():
    code = "import sys, fmtbench.cli; print({'torch', 'numpy', 'PIL'} & {*sys.modules})"
    assert run_python(code) == "set()\n"


def test_windows_gets_a_message(cli, photos, monkeypatch):
    monkeypatch.setattr("fmtbench.core.errors.sys", SimpleNamespace(platform="win32"))
    assert_one_message(cli("inspect", photos), 2, "WSL")


@pytest.mark.parametrize(("words", "expected"), [("co", "convert"), ("run --stor", "--storage")])
def test_bash_completes(words, expected):
    script = f"""
        source <(_FMTBENCH_COMPLETE=source_bash fmtbench)
        COMP_WORDS=(fmtbench {words}) COMP_CWORD={len(words.split())}
        _fmtbench_completion fmtbench
        echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    found = subprocess.run(
        ["bash", "-c", script], env=os.environ | path, capture_output=True, text=True
    )
    assert found.stdout.split() == [expected], found.stderr
