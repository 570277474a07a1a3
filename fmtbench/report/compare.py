"""Runs side by side, each against the first."""

from collections.abc import Mapping
from typing import Any

from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import Row, cautions, rows_of
from fmtbench.report.document import Cell, Document, Number, Part, Section, Table, Text
from fmtbench.report.wording import case_names, data_line, gain, no_figure, rate

_Key = tuple[str, ...]


def _rows(results: Results) -> dict[_Key, Row]:
    rows = rows_of(results, results.cases)
    return {(*case_names(row), str(row.case.reuse)): row for row in rows}


def _circumstances(results: Results) -> dict[str, Any]:
    data = results.data
    return {
        "data": (data.count, data.shape, round(results.copies[0].sample_bytes)),
        "transform": results.job.transform or results.job.dataset,
        "batch size": data.batch_size,
        "ring": data.ring_samples,
        "trial length": results.settings["seconds"],
        **results.machine,
        **{f"storage {each.name}": each.description for each in results.storages},
        **{f"{name} version": each for name, each in results.versions.items()},
    }


def regressions(runs: Mapping[str, Results]) -> list[str]:
    """Cases of the first run that a later one failed, or ran slower beyond doubt."""
    first, *later = runs
    before, found = _rows(runs[first]), []
    for name in later:
        for key, row in _rows(runs[name]).items():
            old = before.get(key)
            if old is None or not old.ok:
                continue
            if not row.ok or (
                row.fresh.median < old.fresh.median and row.fresh.differs_from(old.fresh)
            ):
                found.append(f"{name}: {', '.join(key[:-1])}, reuse {key[-1]}")
    return found


def comparison_of(runs: Mapping[str, Results]) -> Document:
    first, *later = runs
    opening: list[Part] = [Text(f"{name} is {data_line(run)}") for name, run in runs.items()]
    for name, run in runs.items():
        opening += [Text(f"{name}: {caution}", "caution") for caution in cautions(run)]
    ours = _circumstances(runs[first])
    for name in later:
        theirs = _circumstances(runs[name])
        unlike = [
            f"{k} ({ours[k]}, {theirs[k]})" for k in ours if theirs.get(k, ours[k]) != ours[k]
        ]
        if unlike:
            opening.append(
                Text(f"{first} and {name} are unlike in: {'; '.join(unlike)}.", "caution")
            )
    tables = {name: _rows(run) for name, run in runs.items()}
    cells: list[list[Cell]] = []
    for key in dict.fromkeys(key for table in tables.values() for key in table):
        old, line = tables[first].get(key), list[Cell]([", ".join(key[:3]), *key[3:]])
        for name in runs:
            row = tables[name].get(key)
            if row is None or not row.ok:
                line.append(no_figure(row))
                continue
            change = f", {gain(row.fresh, old.fresh)}" if old and old.ok and name != first else ""
            line.append(Number(row.fresh.median, rate(row.fresh.median) + change))
        cells.append(line)
    table = Table(["where", "format", "reader", "reuse", *runs], cells)
    worse: list[Part] = [*map(Text, regressions(runs))] or [Text("None.")]
    return Document(
        "fmtbench comparison",
        opening,
        [Section("Fresh samples a second", [table], True), Section("Regressions", worse, True)],
    )
