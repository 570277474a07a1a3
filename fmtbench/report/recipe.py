"""The advice as a command and as code: in the report, and in `advice.json`."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from fmtbench.bench.results.advice import Advice, advise, payback_epochs, undecided_storages
from fmtbench.bench.results.file import Results
from fmtbench.bench.settings import EXEC
from fmtbench.formats import FOLDER, with_option
from fmtbench.report.document import Code, Heading, Part, Section, Text
from fmtbench.report.loader_code import image_settings, loader_code
from fmtbench.report.wording import storage_name

_KEYS = (
    *("convert", "speedup", "speedup_interval", "samples_per_s", "baseline_samples_per_s"),
    *("lossless", "psnr", "payback_epochs", "code", "validation"),
)


def recipes(results: Results) -> Section:
    parts = _by_storage(_to_follow(results), results)
    if parts:
        batch = "(images, labels)" if results.job.pairs else "a dict with every field"
        batch = "as under torch's DataLoader" if results.job.dataset else batch
        parts.append(Text(f"Each batch is {batch}. advice.json has the same for scripts.", "small"))
    return Section("How to do it", parts, brief=True)


def offered_recipes(results: Results) -> Section:
    offers = (advice.offer for advice in advise(results) if not advice.unanswered)
    return Section("How to take the offer", _by_storage(filter(None, offers), results), brief=True)


def validation_recipes(results: Results) -> Section:
    key = "The same loader in order, with no reuse and no random steps."
    if results.job.dataset:
        key = "The same loader in order. Give it your validation Dataset."
    elif not results.data.validation_split:
        key += (
            " The source has no validation split, so give it the path of your validation data. If "
            "the advice converts, first convert that data with the same flags."
        )
    return Section.explained(
        "How to validate", key, _by_storage(_to_follow(results), results, True)
    )


def _to_follow(results: Results) -> list[Advice]:
    decided = (advice for advice in advise(results) if not advice.unanswered)
    # For the user's own Dataset, the number of workers is advice too.
    always = results.job.dataset or not results.job.lines
    return [each for each in decided if each.choice is not each.baseline or always]


def _by_storage(found: Iterable[Advice], results: Results, validating: bool = False) -> list[Part]:
    storages = defaultdict[tuple[Part, ...], list[str]](list)
    for advice in found:
        storages[_recipe(advice, results, validating)].append(storage_name(advice.storage))
    return [
        p for recipe, names in storages.items() for p in (Heading(" and ".join(names)), *recipe)
    ]


def _recipe(advice: Advice, results: Results, validating: bool) -> tuple[Part, ...]:
    flags, source = convert_flags(advice, results), str(results.settings["source"] or "photos")
    # The offer has a name of its own, so that both can be tried. Neither may hold the source.
    out = "data" if advice.choice.lossless or results.accepts_loss else "smaller"
    out += "-converted" * (out in PurePath(source).parts)
    code = loader_code(advice, results, validating)
    if validating and not results.data.validation_split:
        return (Code("python", code.rstrip()),)
    code += f"\nloader = make_loader({out if flags else source!r})"
    either = "Start your script as `fmtbench exec train.py`, or else use this code."
    running = [Text(either)] * (advice.choice.case.reader == EXEC)
    if flags is None or validating:
        return (*running, Code("python", code))
    words = ["fmtbench", "convert", "./" * source.startswith("-") + source, out, *flags]
    return Code("sh", " ".join(map(_quoted, words))), *running, Code("python", code)


def _quoted(word: str) -> str:
    """A report spells control characters out, so printf makes them again, in any shell."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (bytes([byte]) for byte in os.fsencode(word))
    spelled = (c.decode() if c.isalnum() or c in b"/._" else f"\\{c[0]:03o}" for c in plain)
    return f"\"$(printf '{''.join(spelled)}')\""


def to_json(results: Results) -> str | None:
    blank = {"written_by": "fmtbench", "complete": False} | dict.fromkeys((*_KEYS, "with_loss"))
    entries: dict[str, Any] = {storage.name: blank for storage in undecided_storages(results)}
    for advice in advise(results):
        with_loss = advice.with_loss and _entry(advice.with_loss, results)
        entries[advice.storage.name] = _entry(advice, results) | {"with_loss": with_loss}
    return json.dumps(entries, indent=1) + "\n" if entries else None


def _entry(advice: Advice, results: Results) -> dict[str, Any]:
    gain, choice = advice.speedup, advice.choice
    return {
        "written_by": "fmtbench",
        "complete": advice.complete,
        "convert": convert_flags(advice, results),
        "speedup": gain and gain.median,
        "speedup_interval": [gain.low, gain.high] if gain and gain.count > 1 else None,
        "samples_per_s": choice.fresh.median,
        "baseline_samples_per_s": advice.baseline and advice.baseline.fresh.median,
        "lossless": choice.lossless,
        "psnr": None if choice.lossless else choice.psnr,
        "payback_epochs": payback_epochs(advice, results),
        "code": loader_code(advice, results),
        "validation": loader_code(advice, results, validating=True),
    }


def convert_flags(advice: Advice, results: Results) -> list[str] | None:
    case = advice.choice.case
    if advice.choice.copy.conversion_seconds is None:
        return None
    flags = {"format": case.format, "encoding": case.encoding, "quality": case.quality}
    flags |= image_settings(results, case.size)
    if case.format == FOLDER:  # These only say how to read it.
        flags |= dict.fromkeys(("mode", "classes", "fields"))
    if case.format in with_option("pickle_protocol"):
        flags["pickle_protocol"] = results.settings.get("pickle_protocol")
    given = ((name, value) for name, value in flags.items() if value is not None)
    return [word for name, value in given for word in (f"--{name.replace('_', '-')}", str(value))]
