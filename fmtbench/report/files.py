"""Writing a report into a folder without harming what else is there."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from fmtbench.bench.results.file import RESULTS, Results
from fmtbench.core.errors import Error, cause
from fmtbench.report import markdown, spreadsheet
from fmtbench.report.compare import comparison_of
from fmtbench.report.content import report_of
from fmtbench.report.document import Document
from fmtbench.report.html import to_html

# Each file that fmtbench writes, and what it finds near the start of its own.
_SIGNATURES = {
    RESULTS: '"written_by": "fmtbench"',
    "results.csv": spreadsheet.SIGNATURE,
    "report.md": markdown.SIGNATURE,
    "report.html": markdown.SIGNATURE,
}
REPORTS = tuple(name for name in _SIGNATURES if name != RESULTS)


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
                if path.is_symlink() or _SIGNATURES[path.name] not in file.read(200):
                    raise Error(
                        f"{path} exists, and fmtbench did not write it. "
                        "Move it away, or give another --out."
                    )
    except OSError as error:
        raise Error(f"Cannot write to {out}: {cause(error)}. Give another --out.") from error


def write_report(runs: Mapping[str, Results], out: Path) -> None:
    document = document_of(runs)
    texts = (spreadsheet.to_csv(runs), markdown.to_markdown(document), to_html(document))
    claim(out, REPORTS)
    for name, text in zip(REPORTS, texts, strict=True):
        (out / name).write_text(text, encoding="utf-8")
