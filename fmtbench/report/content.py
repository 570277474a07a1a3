"""What the report of one run says."""

from collections import defaultdict
from functools import partial

from fmtbench.bench.results.file import Results
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.results.summary import (
    FLAGS,
    Group,
    Row,
    cautions,
    groups_of,
    measured_rows,
    rows_of,
)
from fmtbench.core.text import counted
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.report import charts, explanation
from fmtbench.report.clients import clients
from fmtbench.report.decision import decision
from fmtbench.report.document import (
    Cell,
    Chart,
    Document,
    Heading,
    Number,
    Part,
    Section,
    Table,
    Text,
    number,
)
from fmtbench.report.options import options, sample_times, transform_steps, worst_crops
from fmtbench.report.recipe import offered_recipes, recipes, validation_recipes
from fmtbench.report.wording import (
    CASE_COLUMNS,
    READERS,
    by_copy,
    case_names,
    data_line,
    gain,
    group_name,
    interval,
    no_figure,
    rate,
    storage_name,
)


def report_of(results: Results) -> Document:
    every = groups_of(results)
    groups = [group for group in every if any(row.ok for row in group.rows + group.extras)]
    sections = [
        decision(results),
        recipes(results),
        offered_recipes(results),
        validation_recipes(results),
        _failures(results),
        sample_times(results),
        options(results),
        worst_crops(results),
        transform_steps(results),
        _speeds(groups),
        clients(results),
        explanation.accelerator(results),
        explanation.gains(groups),
        _reuse(groups),
        explanation.trade_offs(results),
        explanation.ceilings(results, every),
        _sizes(results),
        _cases(results),
        _method(results),
    ]
    opening: list[Part] = [Text(data_line(results))]
    opening += [Text(caution, "caution") for caution in cautions(results)]
    return Document("fmtbench report", opening, [each for each in sections if each.parts])


def _speeds(groups: list[Group]) -> Section:
    parts: list[Part] = []
    for group in groups:
        table = by_copy(group)
        found = {way for rows in table.values() for way in rows}
        ways = sorted(found, key=lambda way: (way[1], READERS.index(way[0])))
        header = [reader + (f", reuse {reuse}" if reuse > 1 else "") for reader, reuse in ways]
        cells: list[list[Cell]] = [
            [name, *(_speed(rows.get(w), group) for w in ways)] for name, rows in table.items()
        ]
        series = {
            f"{way[0]} reader": [_if_ok(rows.get(way)) for rows in table.values()]
            for way in ways
            if way[1] == 1
        }
        parts.append(Heading(group_name(group)))
        if group.rows and any(map(any, series.values())):
            draw = partial(charts.bars, [*table], series, "fresh samples a second")
            parts.append(Chart(f"Samples a second on {group_name(group)}", draw))
        parts.append(Table(["format", *header], cells))
    if parts:
        key = (
            "Samples delivered a second, as medians, and against the baseline in brackets. With "
            "reuse N, only one in N is fresh. 'Unclear' means too few trials to tell."
        )
        flags = {
            flag for group in groups for row in group.rows + group.extras for flag in row.flags
        }
        marked = f" A * marks a flagged case ({', '.join(sorted(flags))})." if flags else ""
        parts.append(Text(key + marked, "small"))
    return Section("Speed", parts, brief=True)


def _if_ok(row: Row | None) -> Estimate | None:
    return row.fresh if row and row.ok else None


def _speed(row: Row | None, group: Group) -> Number:
    if row is None or not row.ok:
        return no_figure(row)
    text = rate(row.delivered.median) + "*" * bool(row.flags)
    if row.case.reuse == 1 and group.baseline:
        text += (
            " (base)" if row is group.baseline else f" ({gain(row.fresh, group.baseline.fresh)})"
        )
    return Number(row.delivered.median, text)


def _failures(results: Results) -> Section:
    by_cause: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows_of(results, results.all_cases):
        if not row.ok:
            by_cause[storage_name(row.storage), row.case.status].append(row)
    parts: list[Part] = []
    for (storage, status), rows in by_cause.items():
        names = [*dict.fromkeys(f"{row.case.format} {row.case.reader}" for row in rows)]
        which = ", ".join(names) if len(names) <= 4 else counted(len(rows), "case")
        parts.append(Text(f"{storage}, {which}: {status}"))
    return Section("Not measured", parts, brief=True)


def _reuse(groups: list[Group]) -> Section:
    parts: list[Part] = []
    for group in groups:
        measured = [row for row in group.rows if row.ok]
        amounts = sorted({row.case.reuse for row in measured} - {1})
        if not amounts:
            continue
        reader = "direct" if any(row.case.reader == "direct" for row in measured) else "library"
        table = by_copy(group)
        series = {"no reuse": [_if_ok(rows.get((reader, 1))) for rows in table.values()]}
        for amount in amounts:
            reused = [rows.get((reader, amount)) for rows in table.values()]
            series[f"reuse {amount}, fresh"] = [*map(_if_ok, reused)]
            series[f"reuse {amount}, delivered"] = [
                row.delivered if row and row.ok else None for row in reused
            ]
        draw = partial(charts.bars, [*table], series, "samples a second")
        name = f"{group_name(group)}, {reader} reader"
        parts += [Heading(name), Chart(f"Reuse on {name}", draw)]
    key = "Reuse repeats samples. It keeps a GPU busy, but training sees only the fresh ones anew."
    return Section.explained("Reuse", key, parts)


def _sizes(results: Results) -> Section:
    cells: list[list[Cell]] = [
        [
            f"{copy.format} {copy.variant.name}",
            number(copy.bytes_on_disk, show_bytes),
            number(copy.bytes_on_disk / (copy.sample_bytes * results.data.count) - 1, "{:.0%}"),
            number(copy.conversion_seconds, show_seconds),
            copy.chunks or "",
        ]
        for copy in results.copies
        if not copy.control
    ]
    header = ["format", "on disk", "overhead", "conversion", "chunks"]
    return Section("Size and conversion", [Table(header, cells)])


def _cases(results: Results) -> Section:
    rows = measured_rows(results)
    records = [*map(_case_cells, rows)]
    parts: list[Part] = [Table([*records[0]], [[*r.values()] for r in records])] if rows else []
    raised = {flag for row in rows for flag in row.flags}
    parts += [Text(f"{flag}: {why}.", "small") for flag, why in FLAGS.items() if flag in raised]
    return Section("Every case", parts)


def _case_cells(row: Row) -> dict[str, Cell]:
    case, fresh, trial, figures = row.case, row.fresh, row.case.trials[0], row.figures
    options = "".join(f", {name}={value}" for name, value in case.options.items())
    return {
        **dict(zip(CASE_COLUMNS, case_names(row), strict=True)),
        "reuse": number(case.reuse),
        "fresh/s": number(fresh.median, rate),
        "95% interval": interval(fresh),
        "trials": number(fresh.count),
        "delivered/s": number(row.delivered.median, rate),
        "MB/s": number(figures["storage_mb_per_s"], "{:,.1f}"),
        "read/wanted": number(figures["read_amplification"], "{:.2f}"),
        "first batch": number(figures["first_batch_s"], show_seconds),
        "CPU a sample": number(figures["cpu_us_per_sample"], "{:,.0f} us"),
        "batch p50": number(figures["batch_p50_s"], _milliseconds),
        "batch p99": number(figures["batch_p99_s"], _milliseconds),
        "memory": number(figures["memory_bytes"], show_bytes),
        "requests a sample": number(figures["requests_per_sample"], "{:.2f}"),
        "emulator late": number(figures["emulator_lateness"], "{:.0%}"),
        "classes": number(figures["class_diversity"], "{:.0%}"),
        "neighbours kept": number(row.neighbours, "{:.0%}"),
        "batches between uses": number(figures["reuse_distance"]),
        "workers": f"{trial.workers} {trial.executor}{options}",
        "flags": ", ".join(row.flags),
    }


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def _method(results: Results) -> Section:
    settings, machine = results.settings, results.machine
    facts: list[list[Cell]] = [[storage_name(s), s.description] for s in results.storages]
    facts += [
        ["machine", f"{machine['processor']}, {machine['cores']} cores, "
         f"{show_bytes(machine['memory_bytes'])} of memory, {machine['system']}"],
        ["device", machine["device"]],
        ["versions", ", ".join(f"{name} {each}" for name, each in results.versions.items())],
    ]  # fmt: skip
    trials = f"Each case has {counted(settings['repeats'], 'trial')}"
    if settings.get("adaptive"):
        trials = "Each case has one trial, and those that the advice turns on have more"
    checked, baseline = "the content of some batches", "The baseline is"
    verified = "samples from all over the data" if results.job.transform else "every sample"
    if results.job.baseline:
        baseline = "The baseline is your loader, whose samples are only counted. Beside it are"
    if results.job.transform:
        trials = f"Every case runs the transform, and delivers its result. {trials}"
        checked = "the labels of some batches"
    texts = [
        f"{trials}. Trials are interleaved, each "
        f"in a fresh process. A trial times whole epochs, cut to about {settings['seconds']:g} s, "
        "from idle workers to the last batch on the device. A cold trial is one epoch, after "
        "eviction or on a new mount, and is checked to have been cold. Caches inside a file "
        "server, a drive or a hypervisor are out of reach.",
        f"{baseline} the folder's files, decoded by Pillow under torch's DataLoader. Library "
        "readers use the format's own library and Pillow, with the best workers and options of a "
        "short search. Direct readers use the Loader's defaults, but do not read ahead, so that "
        "their figures hold for data that is larger than memory. Loose files are always shuffled "
        f"globally. Block shuffle and reuse mix within {results.data.ring_samples:,} samples.",
        f"The pixels of {verified} were checked for every reader. In each trial, the number of "
        "times that "
        f"each sample came and {checked} were checked, outside the timed part.",
    ]
    if results.job.dataset:
        texts[1:] = [
            "Your Dataset runs unchanged in every case, with the best number of workers of a short "
            "search. A batch from fmtbench's loader was checked to have the shapes and the targets "
            "that it has under torch's."
        ]
    return Section("Method", [*map(Text, texts), Table(["what", "was"], facts)])
