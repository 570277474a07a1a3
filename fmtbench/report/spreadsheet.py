"""`results.csv`: a row for each case."""

import csv
import io
from collections.abc import Mapping

from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import CaseResult, Results
from fmtbench.bench.results.summary import Row, is_too_small, rows_of
from fmtbench.bench.settings import ORIGINAL
from fmtbench.core.text import spreadsheet_text
from fmtbench.images.codec import JPEG_QUALITY

SIGNATURE = "format,encoding,reader,storage,emulated,"


def to_csv(runs: Mapping[str, Results]) -> str:
    """Several runs are told apart by a last column, `run`."""
    records = [
        _record(row, results) | ({"run": name} if len(runs) > 1 else {})
        for name, results in runs.items()
        for row in rows_of(results, _cases(results))
    ]
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_cell, record.values()) for record in records)
    return stream.getvalue()


def _cases(results: Results) -> list[CaseResult]:
    """Under a transform the extras are the search for what to store. Otherwise they are asides."""
    both = (each for advice in advise(results) for each in (advice, advice.offer) if each)
    advised = {id(each.choice.case) for each in both}
    extras = [case for case in results.extras if results.job.transform or id(case) in advised]
    return results.cases + extras


def _record(row: Row, results: Results) -> dict[str, object]:
    case, trial = row.case, row.case.trials[0] if row.case.trials else None
    fresh = row.fresh if row.ok else None
    encoded_here = case.encoding == "jpeg" and row.copy.path is None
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
        # These are empty for a case that is not ok.
        "samples_per_s": row.delivered.median if row.ok else None,
        "fresh_samples_per_s": fresh and fresh.median,
        "storage_mb_per_s": row.figures["storage_mb_per_s"],
        "fresh_low": fresh.low if fresh and fresh.count > 1 else None,
        "fresh_high": fresh.high if fresh and fresh.count > 1 else None,
        "trials": fresh and fresh.count,
        **row.figures,
        "flags": ", ".join(row.flags),
        "bottleneck": ceilings_of(row, results).bottleneck if row.ok else None,
        "cache": case.cache,
        "executor": trial and trial.executor,
        "bytes_on_disk": row.copy.bytes_on_disk,
        "conversion_s": row.copy.conversion_seconds,
        "too_small": is_too_small(results),
        "clients": case.clients,
        "slowest_client_per_s": row.slowest_client,
        "over_http": row.storage.over_http,
        "transform": results.job.transform,
        "stored_size": _stored_size(row, results),
        "quality": case.quality or (JPEG_QUALITY if encoded_here else None),
        "psnr": None if row.lossless else row.psnr,
        "dataset": results.job.dataset,
    }


def _stored_size(row: Row, results: Results) -> str:
    resized_here = row.case.encoding != ORIGINAL and row.copy.path is None
    return row.case.size or (results.data.size if resized_here else None) or ORIGINAL


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 6)
    return spreadsheet_text(value) if isinstance(value, str) else value
