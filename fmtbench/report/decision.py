"""The first screen of a report: what to do, the gain, the cost, and why."""

import math

from fmtbench.bench.results.advice import (
    WORTH_A_LOSS,
    WORTH_CHANGING,
    Advice,
    advise,
    fed_from,
    feeding,
    payback_epochs,
    pick,
    undecided_storages,
)
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.coverage import unanswered
from fmtbench.bench.results.file import Results, StorageInfo
from fmtbench.bench.results.summary import Row, rows_of
from fmtbench.bench.settings import BUSY_ENOUGH, DATASET_READERS, DROP_IN, EXEC, TORCH, YOURS
from fmtbench.core.text import counted
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.formats import FOLDER
from fmtbench.report.document import Card, Part, Section, Text
from fmtbench.report.wording import rate, storage_name, times, way_name

_ENCODINGS = {
    "raw": "raw pixels",
    "original": "the files as they are",
    "png": "PNG",
    "jpeg": "JPEG",
}
_LOADERS = {
    TORCH: "keep torch's DataLoader",
    DROP_IN: "load with fmtbench.DataLoader",
    EXEC: "start your script with fmtbench exec",
}
_LIMITS = {
    "bandwidth": "the storage's bandwidth",
    "requests": "the requests a second that the storage allows",
    "latency": "the wait for each request to the storage",
    "decoding": "decoding the images",
    "device copy": "the copy to the device",
    "CPU": "the CPU",
    "waiting": "the hand-over of batches",
}


def decision(results: Results) -> Section:
    found, lacking = {a.storage.name: a for a in advise(results)}, undecided_storages(results)
    cards: list[Part] = []
    for storage in results.storages:
        if storage in lacking:
            cards.append(_too_little(storage, found.get(storage.name), results))
        elif advice := found.get(storage.name):
            facts = {
                "Gain": _gain(advice),
                "Step": _step(advice, results),
                "GPU": _placement(advice, results),
                "Cost": _cost(advice, results),
                "Why": _why(advice, results),
                "Limit": _limit(advice.choice, results) if advice.choice is advice.best else "",
                "Doubt": _doubts(advice),
            }
            offer = _offer(advice, results)
            cards.append(
                Card(storage_name(storage), _verdict(advice, results), _given(facts), offer)
            )
    return Section("What to use", cards or [Text("No case could be measured.")], brief=True)


def _given(facts: dict[str, str]) -> list[tuple[str, str]]:
    return [(name, text) for name, text in facts.items() if text]


def _too_little(storage: StorageInfo, advice: Advice | None, results: Results) -> Card:
    cases = [case for case in unanswered(results.all_cases) if case.storage == storage.name]
    missing = "; ".join(dict.fromkeys(map(way_name, rows_of(results, cases))))
    facts = {
        "Missing": f"{missing}.",
        "So far": f"{way_name(advice.best)}. {_gain(advice)}" if advice else "",
        "Next": "Finish the run with --resume, and a larger --budget if you gave one.",
    }
    return Card(storage_name(storage), "Too little was measured to advise.", _given(facts))


def _offer(advice: Advice, results: Results) -> Card | None:
    if (offer := advice.offer) is None:
        return None
    gain = _gain(offer)
    if advice.choice is not advice.baseline:
        further = times(offer.choice.fresh.median / advice.choice.fresh.median)
        gain += f" That is {further} as fast as the advice."
    facts = {"Gain": gain, "Step": _step(offer, results), "GPU": _placement(offer, results)}
    facts["Cost"] = _cost(offer, results)
    return Card("Offer, if the pixels may change", _verdict(offer, results), _given(facts))


def _verdict(advice: Advice, results: Results) -> str:
    case, copy = advice.choice.case, advice.choice.copy
    if advice.choice is not advice.best:
        return "Loading is not your bottleneck: change nothing."
    if case.reader in DATASET_READERS:
        workers = counted(case.trials[0].workers, "worker")
        loading = f"{_LOADERS[case.reader]}, with {workers}."
        if advice.converts:
            stored = _stored(advice, results)
            return f"Give your Dataset a copy of the folder, as {stored}, and {loading}"
        return f"Keep your Dataset and your files, and {loading}"
    if advice.choice is advice.baseline:
        return "Do not convert, and keep your loader: change nothing."
    if not advice.converts:
        compared = any(not row.case.is_source for row in advice.rows)
        return "Do not convert. " * compared + "Read the folder with fmtbench's loader."
    if copy.path is not None:
        return f"Use {case.format} with the {case.reader} reader and {case.shuffle} shuffle."
    return f"Convert to {case.format}, storing {_stored(advice, results)}."


def _stored(advice: Advice, results: Results) -> str:
    case = advice.choice.case
    what = _ENCODINGS[case.encoding] + (f" of quality {case.quality}" if case.quality else "")
    if size := case.size or (results.data.size if case.encoding != "original" else None):
        what += f" with a shorter side of {size}" if size.isdigit() else f" at {size}"
    return what


def _baseline_name(baseline: Row) -> str:
    names = {YOURS: "your loader", TORCH: "your Dataset under torch's DataLoader"}
    return names.get(baseline.case.reader, "the folder under torch's DataLoader")


def _gain(advice: Advice) -> str:
    choice, baseline, gain = advice.choice, advice.baseline, advice.speedup
    speed = f"{rate(choice.fresh.median)} samples/s {choice.case.page_cache}"
    speed += f" from {choice.case.clients} clients in all" if choice.case.clients > 1 else ""
    if baseline is None or gain is None:
        return f"It loads {speed}."
    if baseline is choice:
        return f"None. The baseline, {_baseline_name(baseline)}, loads {speed}."
    interval = f"95% interval {times(gain.low)} to {times(gain.high)}"
    return (
        f"{times(gain.median)} as fast as {_baseline_name(baseline)} "
        f"({interval if gain.count > 1 else 'one trial, so no interval'}): "
        f"{speed}, against {rate(baseline.fresh.median)}."
    )


def _step(advice: Advice, results: Results) -> str:
    before = feeding(advice.baseline, results) if advice.baseline else []
    after, seconds = feeding(advice.choice, results), results.settings.get("step_time")
    if not after:
        return ""
    step = f"A step of {show_seconds(seconds)}" if seconds else "Your step"
    text = f"{step} waits for data {1 - (before or after)[0].utilisation:.0%} of the time"
    if before and advice.choice is not advice.baseline:
        text += f"; with this, {1 - after[0].utilisation:.0%}"
        if after[0].rate and before[0].rate:
            text += f". Training runs {times(after[0].rate / before[0].rate)} as fast"
    if (last := after[-1]).reuse == 1:
        return f"{text}."
    busy = f"it {last.utilisation:.0%} busy"
    if last.utilisation < BUSY_ENOUGH:
        return f"{text}. Even Reuse({last.reuse}) kept {busy}, short of {BUSY_ENOUGH:.0%}."
    least = f"Reuse({last.reuse}), which repeats samples, is the least to pass {BUSY_ENOUGH:.0%}"
    return f"{text}. {least}: it kept {busy}."


def _placement(advice: Advice, results: Results) -> str:
    job, choice = results.job, advice.choice
    usual, staged = (fed_from(choice, results, place) for place in ("auto", "device"))
    if not (usual and staged):
        cuda = choice.case.trials[0].device.startswith("cuda") and choice.case.has_placement
        untried = cuda and (job.transform or job.dataset) and not job.step
        return "Give --step to learn whether the transform is better left to it." * bool(untried)
    gain = times((staged[0].rate or 0) / (usual[0].rate or 1))
    found = f"With process_on='device', training ran {gain} as fast as with the workers alone"
    if feeding(choice, results) == staged:
        return f"Leave the transform to it. {found}, and the images differed only by rounding."
    return f"Keep the transform in the workers. {found}."


def _cost(advice: Advice, results: Results) -> str:
    copy, data = advice.choice.copy, results.data
    if copy.conversion_seconds is None:
        return ""
    scale, source = data.source_count / data.count, results.copies[0]
    text = (
        f"{show_bytes(copy.bytes_on_disk * scale)} and about "
        f"{show_seconds(copy.conversion_seconds * scale)} to convert on the local disk"
        + (f" (projected to all {data.source_count:,} samples)" if data.sampled else "")
    )
    if epochs := payback_epochs(advice, results):
        text += f", repaid in {counted(epochs, 'epoch')}"
        text += "" if feeding(advice.choice, results) else " if loading is what holds training up"
    text += f". The source takes {show_bytes(source.bytes_on_disk * scale)}."
    return f"{text} {_loss(advice)}"


def _loss(advice: Advice) -> str:
    choice = advice.choice
    if choice.lossless:
        return "The pixels do not change."
    text = "It changes the pixels" + (
        f": {choice.fidelity.psnr:.1f} dB PSNR, and {choice.fidelity.worst_psnr:.1f} in the worst "
        "crop (higher is closer)."
        if choice.fidelity
        else ", by an amount that was not measured."
    )
    exact = [row for row in advice.options if row.lossless]
    # An offer stands beside the best with no loss. A run may have tried no such conversion.
    tried = any(not row.case.is_source for row in exact) and not advice.unanswered
    if tried and advice.baseline and any(row.lossless for row in advice.eligible):
        best = max(row.fresh.median for row in exact) / advice.baseline.fresh.median
        text += f" With no loss, the best gain is about {times(best)}."
    return text


def _why(advice: Advice, results: Results) -> str:
    choice, best, source = advice.choice, advice.best, results.copies[0]
    if choice is not best:
        gain = times(best.fresh.median / choice.fresh.median)
        return f"Loading could be {gain} as fast, but the step would hardly gain by it."
    if split := next((each.split for each in results.variants), None):
        shares = {name: split[name] / sum(split.values()) for name in [*split][:3]}
        each = ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
        return f"As your Dataset is, a sample's time is {each}."
    if not advice.converts:
        stored = [row for row in advice.eligible if not row.case.is_source]
        aside = ""
        if advice.rows[0] not in advice.eligible and not advice.offer:
            aside = "A faster conversion changes the pixels or shuffles poorly: see The choices."
        if not stored:
            return aside
        # The very one that the decision weighed, and rounded down, or it could seem to be enough.
        rival = pick(stored, advice.sampled)
        percent = math.floor(100 * (rival.fresh.median / choice.fresh.median - 1))
        kind, worth = ("keeps", WORTH_CHANGING) if rival.lossless else ("changes", WORTH_A_LOSS)
        return (
            f"The best conversion that {kind} the pixels is "
            f"{f'{percent}% faster' if percent > 0 else 'no faster'}, and a second copy should "
            f"gain {worth - 1:.0%}. {aside}"
        ).strip()
    if choice.copy.path is not None:
        return ""
    packed = choice.case.format != FOLDER
    reasons = ["a few large files take fewer requests than a file for each image"] * packed
    if choice.case.encoding == "raw":
        reasons.append("raw pixels need no decoding")
    elif choice.case.encoding != "original" and (choice.case.size or results.data.size):
        reasons.append("smaller images are quicker to decode")
    if (shrunk := source.sample_bytes / choice.copy.sample_bytes) > 1.5:
        reasons.append(f"there is {1 / shrunk:.0%} as much to read")
    text = ", ".join(reasons[:-1]) + ", and " * (len(reasons) > 1) + "".join(reasons[-1:])
    return text and f"{text[0].upper()}{text[1:]}."


def _limit(row: Row, results: Results) -> str:
    if (bottleneck := ceilings_of(row, results).bottleneck) != "transform":
        return f"The bottleneck is then {_LIMITS[bottleneck]}."
    slowest, total = max(row.steps, key=lambda s: s.seconds), sum(s.seconds for s in row.steps)
    remedy = "More cores would help, or doing that step on the GPU, a batch at a time"
    if not slowest.fused:
        remedy = f"fmtbench has no fast way to do it. {remedy}"
    return (
        f"The bottleneck is then the transform. Its slowest step is {slowest.name}, at "
        f"{1000 * slowest.seconds:.2f} of its {1000 * total:.2f} ms an image. {remedy}; another "
        "format would not."
    )


def _doubts(advice: Advice) -> str:
    flags = advice.choice.flags
    harm = " That can harm training, so shuffle globally."
    text = f"This case is flagged: {', '.join(flags)}." + harm * advice.choice.poorly_shuffled
    rest = "Not all was measured, so another choice may be faster." * (not advice.complete)
    return f"{text * bool(flags)} {rest}".strip()
