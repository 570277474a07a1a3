"""Writing a report into a folder without harming what else is there."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from fmtbench.bench.results.file import RESULTS, Results
from fmtbench.core.errors import Error, cause
from fmtbench.report import markdown, recipe, spreadsheet
from fmtbench.report.compare import comparison_of
from fmtbench.report.content import report_of
from fmtbench.report.document import Document
from fmtbench.report.html import to_html

ADVICE = "advice.json"
REPORTS = ("results.csv", "report.md", "report.html")
# Each file that fmtbench writes, and what it finds near the start of its own.
_SIGNATURES = {
    RESULTS: '"written_by": "fmtbench"',
    ADVICE: '"written_by": "fmtbench"',
    "results.csv": spreadsheet.SIGNATURE,
    "report.md": markdown.SIGNATURE,
    "report.html": markdown.SIGNATURE,
}
# Room for a storage's name, which comes first in the advice.
_START = 5000


def document_of(runs: Mapping[str, Results]) -> Document:
    return comparison_of(runs) if len(runs) > 1 else report_of(next(iter(runs.values())))


def claim(out: Path, names: Iterable[str]) -> None:
    """Make the folder, and refuse if any of these files is there and is somebody else's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK):
            raise PermissionError("it is read-only")
        for path in (out / name for name in names if os.path.lexists(out / name)):
            with open(path, errors="replace") as file:
                if path.is_symlink() or _SIGNATURES[path.name] not in file.read(_START):
                    raise Error(
                        f"{path} exists, and fmtbench did not write it. "
                        "Move it away, or give another --out."
                    )
    except OSError as error:
        raise Error(f"Cannot write to {out}: {cause(error)}. Give another --out.") from error


def write_report(runs: Mapping[str, Results], out: Path) -> None:
    document = document_of(runs)
    texts = (spreadsheet.to_csv(runs), markdown.to_markdown(document), to_html(document))
    claim(out, [*REPORTS, *[ADVICE] * (len(runs) == 1)])
    for name, text in zip(REPORTS, texts, strict=True):
        (out / name).write_text(text, encoding="utf-8")
    if len(runs) > 1:
        return
    if advice := recipe.to_json(*runs.values()):
        (out / ADVICE).write_text(advice)
    else:
        (out / ADVICE).unlink(missing_ok=True)  # It is an earlier run's.
