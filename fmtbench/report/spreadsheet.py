"""`results.csv`: a row for each case."""

import csv
import io
from collections.abc import Callable, Mapping
from functools import partial

from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import Row, is_too_small, rows_of
from fmtbench.core.text import spreadsheet_text

SIGNATURE = "format,encoding,reader,storage,emulated,"


def _batch_seconds(place: int, row: Row) -> float | None:
    return row.typical(lambda trial: trial.batch_seconds[place] if trial.batch_seconds else None)


# Empty for a case that is not ok.
_FIGURES: dict[str, Callable[[Row], object]] = {
    "samples_per_s": lambda row: row.delivered.median,
    "fresh_samples_per_s": lambda row: row.fresh.median,
    "storage_mb_per_s": lambda row: row.typical(lambda t: t.storage_bytes / t.seconds / 1e6),
    "fresh_low": lambda row: row.fresh.low if row.fresh.count > 1 else None,
    "fresh_high": lambda row: row.fresh.high if row.fresh.count > 1 else None,
    "trials": lambda row: row.fresh.count,
    "first_batch_s": lambda row: row.typical(lambda t: t.first_batch_seconds),
    "cpu_us_per_sample": lambda row: row.typical(lambda t: 1e6 * t.cpu_seconds / t.delivered),
    "read_amplification": lambda row: row.amplification,
    "emulator_lateness": lambda row: row.typical(lambda t: t.lateness),
    "requests_per_sample": lambda row: row.typical(
        lambda t: t.storage_requests and t.storage_requests / t.fresh
    ),
    **{
        f"batch_p{rank}_s": partial(_batch_seconds, place)
        for place, rank in enumerate((50, 95, 99))
    },
    "memory_bytes": lambda row: row.typical(lambda t: t.memory_bytes),
    "class_diversity": lambda row: row.diversity,
    "neighbours_kept": lambda row: row.neighbours,
    "reuse_distance": lambda row: row.typical(lambda t: t.reuse_distance),
    "flags": lambda row: ", ".join(row.flags),
}


def to_csv(runs: Mapping[str, Results]) -> str:
    """Several runs are told apart by a last column, `run`."""
    records = [
        _record(row, results) | ({"run": name} if len(runs) > 1 else {})
        for name, results in runs.items()
        for row in rows_of(results, results.cases)
    ]
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_cell, record.values()) for record in records)
    return stream.getvalue()


def _record(row: Row, results: Results) -> dict[str, object]:
    case, trial = row.case, row.case.trials[0] if row.case.trials else None
    return {
        "format": case.format,
        "encoding": case.encoding,
        "reader": case.reader,
        "storage": case.storage,
        "emulated": row.storage.emulated,
        "device": trial.device if trial else results.machine["device"],
        "workers": trial and trial.workers,
        "page_cache": case.page_cache,
        "shuffle": case.shuffle,
        "reuse": case.reuse,
        "status": case.status,
        **{name: figure(row) if row.ok else None for name, figure in _FIGURES.items()},
        "bottleneck": ceilings_of(row, results).bottleneck if row.ok else None,
        "cache": case.cache,
        "executor": trial and trial.executor,
        "bytes_on_disk": row.copy.bytes_on_disk,
        "conversion_s": row.copy.conversion_seconds,
        "too_small": is_too_small(results),
        "clients": case.clients,
        "slowest_client_per_s": row.slowest_client,
        "over_http": row.storage.over_http,
    }


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 6)
    return spreadsheet_text(value) if isinstance(value, str) else value
