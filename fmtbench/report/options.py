"""The choices behind the advice, with speed, disk space and fidelity side by side."""

from functools import partial

from fmtbench.bench.results.advice import NEAR, PREFERENCE, Advice, advise, way
from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import Row
from fmtbench.bench.settings import DATASET_READERS, ORIGINAL
from fmtbench.core.units import show_bytes
from fmtbench.report import charts
from fmtbench.report.document import (
    Cell,
    Chart,
    Heading,
    Number,
    Part,
    Picture,
    Section,
    Table,
    Text,
    number,
)
from fmtbench.report.wording import (
    copy_name,
    gain,
    interval,
    rate,
    storage_name,
    way_name,
)


def options(results: Results) -> Section:
    parts: list[Part] = []
    for advice in advise(results):
        rows, name = shown_rows(advice), storage_name(advice.storage)
        parts.append(Heading(name))
        if len(rows) > 2:
            series = {
                label: [row.fresh if (row is advice.choice) == advised else None for row in rows]
                for label, advised in (("other", False), ("advised", True))
            }
            draw = partial(charts.bars, [*map(way_name, rows)], series, "samples a second", True)
            parts.append(Chart(f"The choices on {name}", draw))
        header = ["case", "samples/s", "95% interval", "gain", "on disk", "PSNR", "worst", "note"]
        parts.append(Table(header, [_cells(row, advice, results) for row in rows]))
        notes = (_ties(advice), _passed_over(advice, results), _shuffle(advice), _reuse(advice))
        parts += [Text(" ".join(filter(None, notes)))] if any(notes) else []
    if parts:
        key = (
            "The baseline, and the best case for each thing that could be stored. PSNR is in dB. "
            f"Of the cases within {NEAR - 1:.0%} of the fastest, the advice takes the direct "
            "reader, then unchanged pixels, then the least disk space, and then the first of "
            f"{', '.join(PREFERENCE)}: few files that most tools can read come first."
        )
        if results.job.dataset:
            key = (
                f"PSNR is in dB. Within {NEAR - 1:.0%} of the fastest, the least change is advised."
            )
        parts.append(Text(key, "small"))
    return Section("The choices", parts, brief=True)


def shown_rows(advice: Advice) -> list[Row]:
    """Fastest first. The fastest of all is among them, so that the advice can be held to it."""
    shuffles = [row for row in advice.rows if way(row)[:3] == way(advice.best)[:3]]
    theirs = [row for row in advice.rows if row.case.reader in DATASET_READERS]
    wanted = [*theirs, advice.rows[0], advice.eligible[0], *advice.options, *shuffles]
    return [row for row in advice.rows if row in wanted or row.is_baseline]


def _cells(row: Row, advice: Advice, results: Results) -> list[Cell]:
    baseline, fidelity = advice.baseline, None if row.lossless else row.fidelity
    offer, advised = advice.offer, row is advice.choice and not advice.unanswered
    marks = ["advised"] * advised + ["offer"] * bool(offer and row is offer.choice)
    marks += ["baseline"] * (row is baseline) + row.flags
    return [
        way_name(row),
        number(row.fresh.median, rate),
        interval(row.fresh),
        gain(row.fresh, baseline.fresh) if baseline and baseline is not row else number(None),
        number(row.copy.bytes_on_disk * results.data.source_count / row.count, show_bytes),
        Number(row.psnr, "exact") if row.lossless else number(row.psnr, "{:.1f}"),
        number(fidelity.worst_psnr if fidelity else None, "{:.1f}"),
        ", ".join(marks),
    ]


def _ties(advice: Advice) -> str:
    choice, ties = advice.choice, advice.ties
    unclear = [
        row
        for row in advice.eligible
        if row.fresh.median * NEAR >= choice.fresh.median
        and not (row is choice or row.fresh.differs_from(choice.fresh) or row in ties)
    ]
    texts = ("It ties with {}.", "There were too few trials to tell it from {}.")
    found = (
        text.format("; ".join(map(way_name, rows)) if len(rows) < 5 else f"{len(rows)} other cases")
        for text, rows in zip(texts, (ties, unclear), strict=True)
        if rows
    )
    return " ".join(found) if choice is advice.best else ""


def _passed_over(advice: Advice, results: Results) -> str:
    faster, least = advice.rows[0], results.settings.get("min_psnr")
    if faster is advice.eligible[0] or (advice.offer and faster in advice.offer.eligible):
        return ""
    found = "not known" if faster.psnr is None else f"{faster.psnr:.1f} dB"
    why = f"its PSNR is {found}, and --min-psnr asks for {least or 0:g}"
    why = why if (faster.psnr or 0) < (least or 0) else "it changes the pixels for little gain"
    return (
        f"{copy_name(faster)} with {faster.case.shuffle} shuffle reached "
        f"{rate(faster.fresh.median)} samples/s, but "
        f"{'it shuffles poorly' if faster.poorly_shuffled else why}."
    )


def _shuffle(advice: Advice) -> str:
    choice = advice.choice
    if choice.case.shuffle != "block" or not advice.converts or choice.neighbours is None:
        return ""
    share = choice.figures["class_diversity"]
    classes = f"gave {share:.0%} of a true shuffle's classes in a batch and " if share else ""
    return f"Block shuffle {classes}kept {choice.neighbours:.0%} of stored neighbours together."


def _reuse(advice: Advice) -> str:
    rates = " and ".join(
        f"Reuse({row.case.reuse}) delivers {rate(row.delivered.median)} samples/s"
        for row in advice.reused
    )
    return rates and f"{rates}, but reuse repeats samples: it adds no fresh data."


def worst_crops(results: Results) -> Section:
    parts: list[Part] = [
        Picture(
            f"{each.variant.name}: {each.fidelity.psnr:.1f} dB over all, and "
            f"{each.fidelity.worst_psnr:.1f} dB at worst",
            each.fidelity.strip,
        )
        for each in results.variants
        if each.fidelity and each.fidelity.strip
    ]
    key = (
        "Enlarged parts of the crops that lose most, of up to 64 that were compared. The "
        "original's is above, and the stored image's below, in the HTML report."
    )
    return Section.explained("The worst crops", key, parts)


def sample_times(results: Results) -> Section:
    cells: list[list[Cell]] = [
        [
            "the source" if each.variant.encoding == ORIGINAL else each.variant.name,
            *(
                Number(part, f"{1000 * part:.2f} ({part / total:.0%})")
                for part in each.split.values()
            ),
            number(1000 * total, "{:.2f}"),
        ]
        for each in results.variants
        if (total := sum(each.split.values()))
    ]
    header = ["images", "reading", "decoding", "augmenting", "the rest", "in all"]
    key = "Milliseconds on one core, for your Dataset as it is, reading cold from the local disk."
    parts: list[Part] = [Text(key), Table(header, cells)] if cells else []
    return Section("Where a sample's time goes", parts, brief=True)


def transform_steps(results: Results) -> Section:
    timed = [each for each in results.variants if each.steps]
    cells: list[list[Cell]] = [
        [
            steps[0].name,
            "yes" if steps[0].fused else "no",
            *(number(1000 * step.seconds, "{:.2f}") for step in steps),
        ]
        for steps in zip(*(each.steps for each in timed), strict=True)
    ]
    header = ["step", "fast in fmtbench", *(each.variant.name for each in timed)]
    key = "Milliseconds for one image on one core, after decoding, by what is stored."
    return Section.explained("The transform", key, [Table(header, cells)] if cells else [])
