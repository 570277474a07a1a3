"""The parts of a report that say why: gains, ceilings, shuffle quality and the accelerator."""

from functools import partial
from itertools import pairwise

from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import Results, Variant
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.results.summary import Group, Row, measured_rows, under_most_load
from fmtbench.bench.settings import BUSY_ENOUGH
from fmtbench.core.units import show_seconds
from fmtbench.formats import FOLDER
from fmtbench.report import charts
from fmtbench.report.document import Cell, Chart, Heading, Part, Section, Table, Text, number
from fmtbench.report.wording import (
    READERS,
    by_copy,
    copy_name,
    gain,
    group_name,
    rate,
    storage_and_clients,
    storage_name,
)


def gains(groups: list[Group]) -> Section:
    """Each step changes one thing, so the steps multiply to the whole gain."""
    cells: list[list[Cell]] = []
    for group in groups:
        controls = {row.case.variant: row for row in group.controls if row.ok}
        resized = next((row for row in controls.values() if row.case.control == "resizing"), None)
        for name, rows in by_copy(group).items():
            library, direct = (rows.get((reader, 1)) for reader in READERS[:2])
            if not (group.baseline and library and library.ok) or library.case.format == FOLDER:
                continue
            loose = controls.get(library.case.variant)
            if library.case.encoding == "original":
                chain = [group.baseline] * 3
            elif loose:
                chain = [group.baseline, resized or group.baseline, loose]
            else:
                continue
            chain += [library, direct if direct and direct.ok else library]
            steps = [number(None) if a is b else gain(b.fresh, a.fresh) for a, b in pairwise(chain)]
            cells.append([group_name(group), name, *steps, gain(chain[-1].fresh, chain[0].fresh)])
    header = ["where", "format", "resizing", "encoding", "container", "direct reader", "in all"]
    key = (
        "Each column changes one thing, and together they multiply to the last. Resizing: loose "
        "files saved at the final size. Encoding: those files in the dataset's encoding. "
        "Container: the same bytes in the format, through its library. Direct reader: fmtbench's "
        "own reading and JPEG decoding."
    )
    return Section("Where the gain comes from", [Text(key), Table(header, cells)] if cells else [])


def ceilings(results: Results, groups: list[Group]) -> Section:
    parts: list[Part] = []
    for group in groups:
        rows = [row for row in group.rows + group.extras if row.ok and row.case.reuse == 1]
        if not rows:
            continue
        names = [f"{copy_name(row)}, {row.case.reader}" for row in rows]
        limits = [ceilings_of(row, results) for row in rows]
        cells: list[list[Cell]] = [
            [
                name,
                *(number(value, rate) for value in (row.fresh.median, *c.stages)),
                c.bottleneck,
            ]
            for name, row, c in zip(names, rows, limits, strict=True)
        ]
        lowest = [min(filter(None, c.stages), default=None) for c in limits]
        series: dict[str, list[Estimate | None]] = {
            "measured": [row.fresh for row in rows],
            "lowest ceiling": [Estimate.of([value]) if value else None for value in lowest],
        }
        parts.append(Heading(group_name(group)))
        if len(rows) > 2:
            draw = partial(charts.bars, names, series, "fresh samples a second")
            parts.append(Chart(f"Ceilings on {group_name(group)}", draw))
        header = [
            "case",
            "measured",
            "storage",
            "decoding",
            "transform",
            "device copy",
            "bottleneck",
        ]
        parts.append(Table(header, cells))
    key = (
        "Fresh samples a second that each stage could give alone. Storage is its bandwidth or its "
        "IOPS over what the case asks of it for a sample; on a real disk these come from a short "
        "probe, so a case can pass them. Decoding and the transform are one core's rate times the "
        "cores, which the two must share. Decoding is of whole images, so a fused crop can pass "
        "it. Where no stage is 70% busy, the bottleneck is the reader's own CPU time, or the "
        "latency of its requests."
    )
    return Section.explained("Ceilings", key, parts)


def trade_offs(results: Results) -> Section:
    measured = measured_rows(results)
    parts: list[Part] = []
    for storage in results.storages:
        if rows := under_most_load([r for r in measured if r.storage == storage and r.is_plain]):
            case = rows[0].case
            parts.append(
                Heading(f"{storage_and_clients(storage, case.clients)}, {case.page_cache}")
            )
            for title, unit, figure in (
                ("shuffle quality", "% of stored neighbours kept, beyond a true shuffle", _kept),
                ("size", "MB on disk", lambda row: row.copy.bytes_on_disk / 1e6),
            ):
                points = [(copy_name(r), r.case.reader, figure(r), r.fresh.median) for r in rows]
                draw = partial(charts.scatter, points, unit, "fresh samples a second")
                parts.append(Chart(f"Speed against {title} on {storage_name(storage)}", draw))
    key = "Up and to the left is better. Filled marks are direct readers, open ones libraries."
    return Section.explained("Speed against shuffle quality and size", key, parts)


def _kept(row: Row) -> float:
    return 100 * (row.neighbours or 0.0)


def accelerator(results: Results) -> Section:
    names = {storage.name: storage_name(storage) for storage in results.storages}
    cells: list[list[Cell]] = [
        [
            names[tried.storage],
            f"{tried.format} {Variant(tried.encoding, tried.size, tried.quality).name}, "
            + tried.reader
            + ", on the GPU" * (tried.process_on == "device"),
            number(tried.reuse),
            number(tried.rate, rate),
            number(tried.utilisation, "{:.1%}"),
            "passes" if tried.utilisation >= BUSY_ENOUGH else "starved",
        ]
        for tried in results.feeding
    ]
    if not cells:
        return Section("Feeding the step", [])
    step = results.job.step or f"a simulated step of {show_seconds(results.settings['step_time'])}"
    key = (
        f"The baseline and the advised case, feeding {step}. Utilisation is compute "
        f"time over all time from the first batch on, and the mark is {BUSY_ENOUGH:.0%}."
        + " It is capped at what the loader's own rate allows."
        * bool(results.job.step)
    )
    table = Table(["storage", "case", "reuse", "samples/s", "utilisation", "verdict"], cells)
    return Section("Feeding the step", [Text(key), table], brief=True)
