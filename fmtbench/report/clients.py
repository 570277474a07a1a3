"""The parts of a report on many clients, and on how many accelerators a storage could feed."""

import math
from collections import defaultdict
from functools import partial
from itertools import pairwise

from fmtbench.bench.results.advice import Advice, advise
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import Results, Trial
from fmtbench.bench.results.summary import Row, measured_rows
from fmtbench.core.text import counted
from fmtbench.report import charts
from fmtbench.report.document import Cell, Chart, Heading, Part, Section, Table, Text, number
from fmtbench.report.wording import copy_name, rate, storage_name

# ResNet-50 on an H100, as MLPerf Storage 2.0 has it: 400 images in 0.224 s.
REFERENCE_DEMAND = 400 / 0.224
# More clients that add less than this share of what they would on their own have saturated it.
_WORTH_ADDING = 0.25


def clients(results: Results) -> Section:
    measured = measured_rows(results)
    if all(row.case.clients == 1 for row in measured):
        return Section("Clients", [])
    parts: list[Part] = []
    for advice in advise(results):
        chosen, series = advice.choice.case, defaultdict[str, list[Row]](list)
        for row in sorted(measured, key=lambda row: row.case.clients):
            if _conditions(row) == _conditions(advice.choice):
                series[_name(row)].append(row)
        ours = series[_name(advice.choice)]
        parts.append(Heading(f"{storage_name(advice.storage)}, {chosen.page_cache}"))
        if len(ours) > 1:
            # The advised way, the baseline and the best of the rest. More would be a tangle.
            ranked = sorted(
                series.values(),
                key=lambda rows: (
                    rows is not ours,
                    not rows[0].is_baseline,
                    -rows[-1].fresh.median,
                ),
            )
            lines = {_name(rows[0]): {r.case.clients: r.fresh for r in rows} for rows in ranked[:5]}
            ceiling = ceilings_of(advice.choice, results).storage
            draw = partial(
                charts.lines, lines, "clients", "fresh samples a second, in all", ceiling
            )
            parts.append(Chart(f"Clients on {storage_name(advice.storage)}", draw))
        header = ["case", "clients", "in all", "slowest", "each client"]
        parts.append(Table(header, [_cells(row) for rows in series.values() for row in rows]))
        parts.append(Text(f"{_saturation(ours, results)} {_projection(advice, results)}".strip()))
    key = "Fresh samples a second, with every client reading its own share at the same time."
    return Section("Clients", [Text(key), *parts], brief=True)


def _conditions(row: Row) -> tuple[object, ...]:
    return row.storage, row.case.page_cache, row.case.reuse, row.case.cache


def _name(row: Row) -> str:
    return f"{copy_name(row)}, {row.case.reader}, {row.case.shuffle}"


def _cells(row: Row) -> list[Cell]:
    each = [
        row.typical(partial(_rate_of, rank)) or row.fresh.median for rank in range(row.case.clients)
    ]
    figures = (number(row.fresh.median, rate), number(row.slowest_client, rate))
    return [_name(row), number(row.case.clients), *figures, " / ".join(map(rate, each))]


def _rate_of(rank: int, trial: Trial) -> float | None:
    return trial.client_rates[rank] if trial.client_rates else None


def _saturation(rows: list[Row], results: Results) -> str:
    for fewer, more in pairwise(rows):
        growth = more.fresh.median / fewer.fresh.median - 1
        if growth < _WORTH_ADDING * (more.case.clients / fewer.case.clients - 1):
            return (
                f"{_name(more)} saturates at {counted(fewer.case.clients, 'client')}. Its "
                f"bottleneck with {more.case.clients} is {ceilings_of(more, results).bottleneck}."
            )
    return f"{_name(rows[-1])} still gains from the last clients added." if len(rows) > 1 else ""


def _projection(advice: Advice, results: Results) -> str:
    if advice.choice.case.page_cache == "warm":
        return ""
    step, ceiling = results.settings.get("step_time"), ceilings_of(advice.choice, results).storage
    demand = results.data.batch_size / step if step else REFERENCE_DEMAND
    basis = "your --step-time" if step else "ResNet-50 on an H100; give yours with --step-time"
    # A probe from one machine can fall short of what several reach together.
    ceiling = ceiling if ceiling and ceiling >= 0.95 * advice.choice.fresh.median else None
    supply = ceiling or advice.choice.fresh.median
    source = "ceiling" if ceiling else "measured total, since its ceiling is not known,"
    fed = supply / demand
    return (
        f"Projection, not a measurement: this storage's {source} of {rate(supply)} samples/s could "
        f"feed {math.floor(fed) if fed >= 1 else 'less than 1'} of the accelerators that take "
        f"{rate(demand)} samples/s ({basis}), without reuse and given the cores to decode."
    )
