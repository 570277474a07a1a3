import pytest

from fmtbench.sources.files.lines import read_lines

WIDE = ["utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("first", ["a", ".", "é", "猫", "一", "上"])
@pytest.mark.parametrize(
    ("charset", "mark", "given"),
    [
        *((name, "", given) for name in WIDE for given in (None, "utf-16", name)),
        *((name, "\ufeff", "gbk") for name in ("utf-8", *WIDE, "utf-32-le", "utf-32-be")),
        *((name, "", name) for name in ("gbk", "utf-32-le", "utf-32-be")),
    ],
)
def test_a_list_reads_whatever_its_first_letter(tmp_path, count, first, charset, mark, given):
    lines = [f"{first}/1.jpg 0", "b/2.jpg 1"][:count]
    (tmp_path / "list").write_bytes((mark + "\r\n".join(lines)).encode(charset))
    assert [*read_lines(tmp_path / "list", given)] == [*enumerate(lines, 1)]
