"""The examples in the docs, run as they are written."""

import re
import shlex
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import pytest
from helpers import make_coco, picture, run_python

import fmtbench
from fmtbench.formats import EVERY_FORMAT

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Those that can run here. A comment before one names what else it needs."""
    found = re.findall(rf"(?:<!-- needs (.*) -->\n)?```{language}\n((?s:.*?))```", page.read_text())
    return [
        code for needs, code in found if not needs or (needs.isidentifier() and find_spec(needs))
    ]


@pytest.fixture(scope="module")
def home(photos, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "photos").symlink_to(photos)
    fmtbench.convert(photos, home / "data", formats=EVERY_FORMAT, size=64)
    return home


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_each_format_opens_in_its_own_library_with_fmtbench_absent(home, name):
    page = ROOT / "docs/formats.md"
    assert f"data/{name}/" in page.read_text()
    runnable = (each for each in blocks(page, "python") if f"data/{name}/" in each)
    code = next(runnable, None) or pytest.skip("its framework is not installed")
    absent = "import sys; sys.modules['fmtbench'] = None\n"
    printed = run_python(
        f"{absent}{code}print(label, image.shape, image.tobytes().hex())", cwd=home
    )
    dataset = fmtbench.open(home / "data" / name)
    sample = dataset[dataset.traits.order[0]]
    pixels = sample["image"].permute(1, 2, 0).numpy().tobytes().hex()
    assert printed == f"{sample['label']} (64, 64, 3) {pixels}\n"


def test_text_and_objects_are_read_with_fmtbench_absent(tmp_path):
    fmtbench.convert([{"image": picture(0), "text": "猫"}], tmp_path / "notes", formats="hdf5")
    fmtbench.convert(make_coco(tmp_path, [[[1, 2, 3, 4]]]), tmp_path / "objects", formats="lmdb")
    section = (ROOT / "docs/formats.md").read_text().partition("## Text and objects")[2]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    absent = "import sys; sys.modules['fmtbench'] = None\n"
    printed = run_python(f"{absent}{code}print(ascii(text), boxes, labels)", cwd=tmp_path)
    assert printed == "'\\u732b' [[1. 2. 3. 4.]] [0]\n"


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(home, monkeypatch, page):
    monkeypatch.chdir(home)
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    assert all(list(each) for each in names.values() if isinstance(each, fmtbench.Loader))


def test_the_commands_of_converting(cli, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    for line in "".join(blocks(ROOT / "docs/converting.md", "sh")).splitlines():
        assert cli(*shlex.split(line)[1:]).status == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_its_flags(cli, page):
    for name, rest in re.findall(
        r"^(?:.* )?fmtbench (\w+) (.*)", "".join(_shell(page)), re.MULTILINE
    ):
        known = cli(name, "--help").out
        assert all(flag in known for flag in re.findall(r"--[\w-]+", rest)), rest


def _shell(page):
    return re.findall(r"```sh\n((?s:.*?))```", page.read_text())


def test_the_api_page_names_all_that_is_public():
    page = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/loading.md").read_text()
    for name in (*fmtbench.__all__, *fmtbench.transforms.__all__):
        assert re.search(rf"`(fmtbench\.)?{name}\b", page), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


PUBLIC = [getattr(home, name) for home in (fmtbench, fmtbench.transforms) for name in home.__all__]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_docstrings_explain_every_argument(public):
    assert public.__doc__
    is_error = isinstance(public, type) and issubclass(public, Exception)
    for name in () if is_error or public is fmtbench.Dataset else signature(public).parameters:
        assert re.search(rf"^ +\**{name}: \S", public.__doc__, re.MULTILINE), name
