"""The part of a report that says what to use."""

import math
import os
import shlex

from fmtbench.bench.results.advice import Advice, advise
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import Results, Utilisation
from fmtbench.bench.settings import BUSY_ENOUGH
from fmtbench.core.text import counted
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.formats import with_option
from fmtbench.report.document import Code, Heading, Part, Section, Text
from fmtbench.report.wording import copy_name, rate, storage_name, times


def decision(results: Results) -> Section:
    parts: list[Part] = []
    for advice in advise(results):
        parts += [Heading(storage_name(advice.storage)), Text(_verdict(advice), "lead")]
        paragraphs = (
            (_why(advice, results), _ties(advice), _doubts(advice)),
            (_encoding(advice), _shuffle(advice)),
            (_cost(advice, results), _reuse(advice), _utilisation(advice, results)),
        )
        parts += [Text(" ".join(filter(None, each))) for each in paragraphs if any(each)]
        if command := convert_command(advice, results):
            parts.append(Code("sh", command))
        parts.append(Code("python", python_lines(advice, results)))
    return Section("What to use", parts or [Text("No case could be measured.")], brief=True)


def _verdict(advice: Advice) -> str:
    choice, baseline, case = advice.choice, advice.baseline, advice.choice.case
    what = f"Use {case.format} ({case.encoding})" if advice.converts else "Keep the plain folder"
    if not advice.converts and advice.compared_formats:
        what = "Do not convert. Read the folder"
    speed = f"{rate(choice.fresh.median)} samples/s {case.page_cache}"
    speed += f" from {case.clients} clients in all" if case.clients > 1 else ""
    if baseline and baseline is not choice:
        ratio = times(choice.fresh.median / baseline.fresh.median)
        tie = choice.fresh.ties_with(baseline.fresh)
        speed += f", {'a tie with' if tie else ratio} the plain folder under DataLoader"
    return f"{what} with the {case.reader} reader and {case.shuffle} shuffle: {speed}."


def _why(advice: Advice, results: Results) -> str:
    trial = advice.choice.case.trials[0]
    workers = f"{trial.workers} {trial.executor} workers" if trial.workers else "no workers"
    return f"With {workers}, its bottleneck is {ceilings_of(advice.choice, results).bottleneck}."


def _encoding(advice: Advice) -> str:
    other, text = advice.other_encoding, ""
    if other is not None and advice.converts:
        text = f"Stored as {other.case.encoding}, the best is {rate(other.fresh.median)} samples/s."
    lossy = advice.choice.case.encoding == "jpeg"
    return f"{text} JPEG changes the pixels slightly.".strip() if lossy else text


def _shuffle(advice: Advice) -> str:
    choice, sentences = advice.choice, []
    if choice.case.shuffle == "block" and advice.converts and choice.neighbours is not None:
        share = choice.figures["class_diversity"]
        classes = f"gave {share:.0%} of a true shuffle's classes in a batch and " if share else ""
        sentences.append(
            f"Block shuffle {classes}kept {choice.neighbours:.0%} of stored neighbours together."
        )
    if choice.poorly_shuffled:
        sentences.append(
            "That is poor, and can harm training. Avoid --keep-order, or shuffle globally."
        )
    if (other := advice.other_shuffle) is not None and advice.converts:
        sentences.append(
            f"With {other.case.shuffle} shuffle it is {rate(other.fresh.median)} samples/s."
        )
    if (faster := advice.passed_over) is not None:
        sentences.append(
            f"{copy_name(faster)} with {faster.case.shuffle} shuffle reached "
            f"{rate(faster.fresh.median)} samples/s, but it shuffles poorly."
        )
    return " ".join(sentences)


def _last_utilisation(advice: Advice, results: Results) -> Utilisation | None:
    """The advised case's last attempt, which is the least reuse that passed, if any did."""
    case = advice.choice.case
    way = (case.storage, case.format, case.encoding, case.reader)
    tried = [f for f in results.feeding if (f.storage, f.format, f.encoding, f.reader) == way]
    return tried[-1] if tried else None


def _utilisation(advice: Advice, results: Results) -> str:
    if (last := _last_utilisation(advice, results)) is None:
        return ""
    busy = f"a step of {show_seconds(results.settings['step_time'])} {last.utilisation:.0%} busy"
    if last.utilisation < BUSY_ENOUGH:
        return f"Even Reuse({last.reuse}) kept {busy}, short of {BUSY_ENOUGH:.0%}."
    if last.reuse == 1:
        return f"It kept {busy}, so it needs no reuse."
    least = f"Reuse({last.reuse}), which repeats samples, is the least to pass {BUSY_ENOUGH:.0%}"
    return f"{least}: it kept {busy}."


def _ties(advice: Advice) -> str:
    names = [
        f"{copy_name(row)}{'' if row.case.reader == 'direct' else ' (library)'}"
        for row in advice.ties
    ]
    names = [name for name in dict.fromkeys(names) if name != copy_name(advice.choice)]
    return f"The trials cannot tell it from {', '.join(names)}." if names else ""


def _cost(advice: Advice, results: Results) -> str:
    copy, data, baseline = advice.choice.copy, results.data, advice.baseline
    if not advice.converts or copy.conversion_seconds is None or baseline is None:
        return ""
    scale = data.source_count / data.count
    cost = (
        f"It takes {show_bytes(copy.bytes_on_disk * scale)} and about "
        f"{show_seconds(copy.conversion_seconds * scale)} to convert on the local disk"
        + (f" (projected to all {data.source_count:,} samples)" if data.sampled else "")
    )
    saved = data.count * (1 / baseline.fresh.median - 1 / advice.choice.fresh.median)
    if saved <= 0:
        return f"{cost}."
    epochs = counted(math.ceil(copy.conversion_seconds / saved), "epoch")
    return f"{cost}, repaid in {epochs} if input is what holds training up."


def _reuse(advice: Advice) -> str:
    if not advice.reused:
        return ""
    rates = " and ".join(
        f"Reuse({row.case.reuse}) delivers {rate(row.delivered.median)} samples/s"
        for row in advice.reused
    )
    return f"If that is too slow, {rates}, but reuse repeats samples: it adds no fresh data."


def _doubts(advice: Advice) -> str:
    flags = advice.choice.flags
    return f"This case is flagged: {', '.join(flags)}." if flags else ""


def _source(results: Results) -> str:
    return str(results.settings["source"] or "photos")


def _image_settings(results: Results) -> dict[str, str]:
    chosen = {"size": results.data.size, **{n: results.settings[n] for n in ("fit", "mode")}}
    chosen |= results.settings["source_options"]
    return {n: value for n, value in chosen.items() if value not in (None, "stretch", "rgb")}


def convert_command(advice: Advice, results: Results) -> str | None:
    case = advice.choice.case
    if advice.choice.copy.conversion_seconds is None:
        return None
    flags = {"format": case.format, "encoding": case.encoding} | _image_settings(results)
    if results.settings.get("pickle_protocol") is not None and case.format in with_option(
        "pickle_protocol"
    ):
        flags["pickle-protocol"] = results.settings["pickle_protocol"]
    words = (word for name, value in flags.items() for word in (f"--{name}", str(value)))
    return shlex.join(["fmtbench", "convert", _source(results), "data", *words])


def python_lines(advice: Advice, results: Results) -> str:
    case, trial, data = advice.choice.case, advice.choice.case.trials[0], results.data
    opening: dict[str, object] = {"reader": case.reader} | case.options
    loading: dict[str, object] = {"batch_size": data.batch_size, "shuffle": case.shuffle}
    if not advice.converts:
        path = os.path.join(_source(results), data.split).rstrip("/")
        opening |= _image_settings(results)
    elif advice.choice.copy.conversion_seconds is not None:
        path = os.path.join("data", data.split, case.format)
    else:
        path = advice.choice.copy.path or _source(results)
        loading |= {"size": data.size} if data.size else {}
        opening |= results.settings["source_options"]
    if case.reader == "library":
        executor = "thread" if trial.executor == "thread" else "process"
        loading |= {"workers": trial.workers, "executor": executor}
    arguments = _arguments(loading)
    last = _last_utilisation(advice, results)
    if (reuse := last.reuse if last and last.utilisation >= BUSY_ENOUGH else case.reuse) > 1:
        arguments += f", reuse=fmtbench.Reuse({reuse})"
    return (
        f"dataset = fmtbench.open({path!r}, {_arguments(opening)})\n"
        f"loader = fmtbench.Loader(dataset, {arguments})"
    )


def _arguments(values: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
