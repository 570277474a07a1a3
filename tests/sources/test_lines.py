import pytest
from exports import image, put

import fmtbench
from fmtbench.sources.files.lines import read_lines

WIDE = ["utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("first", ["a", "一"])
@pytest.mark.parametrize(
    ("charset", "mark", "given"),
    [
        *((name, "\ufeff", given) for name in ("utf-8", *WIDE) for given in (None, "gbk")),
        *((name, "", name) for name in ("gbk", *WIDE)),
    ],
)
def test_a_mark_or_else_the_option_tells_the_character_set(tmp_path, first, charset, mark, given):
    lines = [f"{first}/1.jpg 0", "b/2.jpg 1"]
    (tmp_path / "list").write_bytes((mark + "\r\n".join(lines)).encode(charset))
    assert [*read_lines(tmp_path / "list", given)] == [*enumerate(lines, 1)]


@pytest.mark.parametrize("caption", ["a cat on a mat\0", "a\0", "\0a cat"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_nul_does_not_make_a_caption_utf_16(tmp_path, caption, end):
    put(image(tmp_path / "a.png").with_suffix(".txt"), caption + end)
    assert fmtbench.open(tmp_path)[0]["text"] == caption
