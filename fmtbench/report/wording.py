"""How cases and figures are named, the same in every part of a report."""

from collections import defaultdict

from fmtbench.bench.results.file import Results, StorageInfo
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.results.summary import Group, Row
from fmtbench.bench.settings import DATASET_READERS, EXEC, NO_CACHE, TORCH, YOURS
from fmtbench.formats import FOLDER
from fmtbench.report.document import Number

# Library readers come first, since it is they that tell formats apart.
READERS = ("library", "direct", *DATASET_READERS)
CASE_COLUMNS = ("storage", "cache", "shuffle", "format", "reader")


def storage_name(storage: StorageInfo) -> str:
    how = "emulated over HTTP" if storage.over_http else "emulated"
    return f"{storage.name} ({how})" if storage.emulated else storage.name


def group_name(group: Group) -> str:
    later = "" if group.cache == NO_CACHE else f", a later epoch with the cache {group.cache}"
    where = storage_and_clients(group.storage, group.clients)
    return f"{where}, {group.page_cache}, {group.shuffle} shuffle{later}"


def storage_and_clients(storage: StorageInfo, clients: int) -> str:
    return storage_name(storage) + (f", {clients} clients" if clients > 1 else "")


def case_names(row: Row) -> tuple[str, ...]:
    """One for each of CASE_COLUMNS."""
    case = row.case
    cache = case.page_cache + ("" if case.cache == NO_CACHE else f" + {case.cache}")
    where = storage_and_clients(row.storage, case.clients)
    return where, cache, case.shuffle, copy_name(row), case.reader


def no_figure(row: Row | None) -> Number:
    return Number(None, row.case.outcome if row else "-")


def copy_name(row: Row) -> str:
    case = row.case
    return "your loader" if case.reader == YOURS else f"{case.format} {case.variant.name}"


def way_name(row: Row) -> str:
    case = row.case
    if case.format == FOLDER and case.reader != YOURS:
        loader = "torch's DataLoader" if case.under_torch else "fmtbench's loader"
        loader = "fmtbench exec" if case.reader == EXEC else loader
        return f"{'folder' if case.is_source else copy_name(row)}, {loader}"
    how = [case.reader] * (case.reader == "library") + [case.shuffle] * (case.reader != YOURS)
    return ", ".join([copy_name(row), *how])


def rate(value: float) -> str:
    """To three figures, which is already more than a benchmark can tell."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 10 else f"{value:.1f}"


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 0.95 else f"{ratio:.2f}x"


def gain(ours: Estimate, theirs: Estimate) -> Number:
    ratio = ours.median / theirs.median
    doubt = "" if ours.differs_from(theirs) else " tie" if ours.ties_with(theirs) else " unclear"
    return Number(ratio, times(ratio) + doubt)


def interval(rates: Estimate) -> Number:
    text = f"{rate(rates.low)} to {rate(rates.high)}" if rates.count > 1 else "one trial"
    return Number(rates.low, text)


def data_line(results: Results) -> str:
    data, transform = results.data, results.job.transform
    shape = f" of {'x'.join(map(str, data.shape))}" if data.shape else ""
    shape += f" through the transform {transform}" if transform else ""
    shape += f" through the Dataset {results.job.dataset}" if results.job.dataset else ""
    return (
        f"{data.name}: {data.count:,} samples{shape}, in batches of {data.batch_size} to "
        f"{results.machine['device']}. Measured on {results.created[:10]}."
    )


def by_copy(group: Group) -> dict[str, dict[tuple[str, int], Row]]:
    table: dict[str, dict[tuple[str, int], Row]] = defaultdict(dict)
    for row in group.rows + group.extras:
        reader = row.case.reader
        if reader == YOURS:
            reader = TORCH if any(each.case.reader == TORCH for each in group.rows) else "library"
        table[copy_name(row)][reader, row.case.reuse] = row
    return table
