"""The advice as a command and as code: in the report, and in `advice.json`."""

import json
import os
import shlex
from typing import Any

from fmtbench.bench.results.advice import Advice, advise, feeding, payback_epochs
from fmtbench.bench.results.file import Results
from fmtbench.bench.settings import BUSY_ENOUGH, YOURS
from fmtbench.formats import with_option
from fmtbench.report.document import Code, Heading, Part, Section, Text
from fmtbench.report.wording import storage_name

_OUT = "data"


def recipes(results: Results) -> Section:
    storages: dict[tuple[Part, ...], list[str]] = {}
    for advice in advise(results):
        if advice.choice is not advice.baseline or not results.job.lines:
            storages.setdefault(_recipe(advice, results), []).append(storage_name(advice.storage))
    parts: list[Part] = []
    for recipe, names in storages.items():
        parts += [Heading(" and ".join(names)), *recipe]
    if parts:
        batch = "(images, labels)" if results.job.pairs else "a dict of tensors"
        parts.append(Text(f"Each batch is {batch}. advice.json has the same for scripts.", "small"))
    return Section("How to do it", parts, brief=True)


def _recipe(advice: Advice, results: Results) -> tuple[Part, ...]:
    flags, source = convert_flags(advice, results), str(results.settings["source"] or "photos")
    code = f"{loader_code(advice, results)}\nloader = make_loader({_OUT if flags else source!r})"
    if flags is None:
        return (Code("python", code),)
    command = shlex.join(["fmtbench", "convert", source, _OUT, *flags])
    return Code("sh", command), Code("python", code)


def to_json(results: Results) -> str | None:
    entries = {advice.storage.name: _entry(advice, results) for advice in advise(results)}
    return json.dumps(entries, indent=1) + "\n" if entries else None


def _entry(advice: Advice, results: Results) -> dict[str, Any]:
    gain, choice = advice.speedup, advice.choice
    return {
        "written_by": "fmtbench",
        "convert": convert_flags(advice, results),
        "speedup": gain and gain.median,
        "speedup_interval": [gain.low, gain.high] if gain and gain.count > 1 else None,
        "samples_per_s": choice.fresh.median,
        "baseline_samples_per_s": advice.baseline and advice.baseline.fresh.median,
        "lossless": choice.lossless,
        "psnr": None if choice.lossless else choice.psnr,
        "payback_epochs": payback_epochs(advice, results),
        "code": loader_code(advice, results),
    }


def _image_settings(results: Results, size: str | None) -> dict[str, str]:
    size = size or results.data.size
    chosen = {"size": size, "fit": size and results.settings["fit"]}
    chosen |= {"mode": results.settings["mode"]} | results.settings["source_options"]
    return {n: value for n, value in chosen.items() if value not in (None, "stretch")}


def convert_flags(advice: Advice, results: Results) -> list[str] | None:
    case = advice.choice.case
    if advice.choice.copy.conversion_seconds is None:
        return None
    flags = {"format": case.format, "encoding": case.encoding, "quality": case.quality}
    flags |= _image_settings(results, case.size)
    if case.format in with_option("pickle_protocol"):
        flags["pickle_protocol"] = results.settings.get("pickle_protocol")
    given = ((name, value) for name, value in flags.items() if value is not None)
    return [word for name, value in given for word in (f"--{name.replace('_', '-')}", str(value))]


def loader_code(advice: Advice, results: Results) -> str:
    """Python that defines `make_loader(path)`, for the source or the conversion's output."""
    job, case = results.job, advice.choice.case
    if case.reader == YOURS:
        body = f"return baseline({_path(results.data.split)})"
        return _module(["import os"] * bool(results.data.split), job.lines["baseline"], [body])
    place, opening = _dataset(advice, results)
    imports = ["import os"] * (place != "path") + ["import fmtbench"]
    body = f"dataset = fmtbench.open({', '.join([place, *_arguments(opening)])})"
    transform, workers = job.lines.get("transform", ""), case.trials[0].workers
    loading = [f"batch_size={results.data.batch_size}"]
    if advice.choice.is_baseline and (job.takes_images or "pillow" in job.lines):
        imports, transform = [*imports, "import torch"], job.lines.get("pillow", transform)
        loading += ["shuffle=True", f"num_workers={workers}"]
        call = [
            "torch.utils.data.DataLoader",
            "fmtbench.ImageFolder(dataset, transform, fuse=False)",
        ]
    elif job.takes_images:
        loading += [*_order(advice, results), f"num_workers={workers}"]
        loading += ["persistent_workers=True"] * bool(workers)
        call = ["fmtbench.DataLoader", "fmtbench.ImageFolder(dataset, transform)"]
    else:
        loading += [*_order(advice, results), *_loaders_own(advice, results)]
        call = ["fmtbench.Loader", "dataset"]
    listed = (f"    {argument}," for argument in call[1:] + loading)
    return _module(imports, transform, [body, f"return {call[0]}(", *listed, ")"])


def _module(imports: list[str], lines: str, body: list[str]) -> str:
    function = "\n    ".join(["def make_loader(path):", *body])
    return "\n".join([*imports, *filter(None, [lines]), "", function, ""])


def _path(*parts: str) -> str:
    inside = [repr(part) for part in parts if part not in ("", ".")]
    return f"os.path.join({', '.join(['path', *inside])})" if inside else "path"


def _dataset(advice: Advice, results: Results) -> tuple[str, dict[str, object]]:
    case, copy, split = advice.choice.case, advice.choice.copy, results.data.split
    opening: dict[str, object] = {"reader": case.reader} if case.reader != "direct" else {}
    opening |= case.options
    if not advice.converts:
        return _path(split), opening | _image_settings(results, None)
    if copy.path is None:
        return _path(split, case.format), opening
    within = os.path.relpath(copy.path, results.settings["source"])
    return _path(within), opening | results.settings["source_options"]


def _order(advice: Advice, results: Results) -> list[str]:
    """The arguments that both loaders take."""
    case, fed = advice.choice.case, feeding(advice.choice, results)
    # Loose files have no blocks.
    arguments = [f"shuffle={case.shuffle if advice.converts else 'global'!r}"]
    reuse = fed[-1].reuse if fed and fed[-1].utilisation >= BUSY_ENOUGH else case.reuse
    arguments += [f"reuse=fmtbench.Reuse({reuse})"] * (reuse > 1)
    device = results.settings.get("device", "auto")
    # DataLoader leaves batches on the CPU unless it is told.
    if device != "auto" or (results.job.takes_images and results.machine["device"] != "cpu"):
        arguments.append(f"device={device!r}")
    return arguments


def _loaders_own(advice: Advice, results: Results) -> list[str]:
    case, trial, given = advice.choice.case, advice.choice.case.trials[0], dict[str, object]()
    if advice.choice.copy.path and results.data.size:
        given["size"] = results.data.size
    if case.reader == "library":
        executor = "thread" if trial.executor == "thread" else "process"
        given |= {"workers": trial.workers, "executor": executor}
    arguments = _arguments(given) + ["transform=transform"] * bool(results.job.transform)
    pairs = "batch_transform=lambda batch, _: (batch['image'], batch['label'])"
    return arguments + [pairs] * results.job.pairs


def _arguments(values: dict[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]
