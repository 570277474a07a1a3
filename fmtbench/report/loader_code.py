"""The advised loader as Python that defines `make_loader(path)`."""

import os

from fmtbench.bench.results.advice import Advice, feeding
from fmtbench.bench.results.file import Results
from fmtbench.bench.settings import BUSY_ENOUGH, DROP_IN, EXEC, YOURS
from fmtbench.formats import FOLDER

_STILL_RANDOM = "# This is the {0} that you train with. Put the one that you validate with here."


def loader_code(advice: Advice, results: Results, validating: bool = False) -> str:
    """`path` is the source, or the conversion's output."""
    job, case = results.job, advice.choice.case
    split = (validating and results.data.validation_split) or results.data.split
    if case.reader == YOURS:
        lines = job.lines["baseline"] + f"\n{_STILL_RANDOM.format('loader')}" * validating
        return _module(
            [], lines, [f"return baseline({_path('' if advice.choice.copy.places else split)})"]
        )
    if job.dataset:
        return _over_their_dataset(advice, results, validating)
    place, opening = _dataset(advice, results, split)
    body = [f"dataset = fmtbench.open({', '.join([place, *opening])})"]
    imports, transform = ["import fmtbench"], _transform(results, validating)
    arguments = [f"batch_size={results.data.batch_size}"]
    workers = f"num_workers={case.trials[0].workers}"
    if case.under_torch and (job.takes_images or ("pillow" in job.lines and not validating)):
        imports, transform = [*imports, "import torch"], job.lines.get("pillow", transform)
        arguments += [f"shuffle={not validating}", workers]
        arguments += ["pin_memory=True"] * _has_gpu(results)
        kind = "torch.utils.data.DataLoader"
        dataset = "fmtbench.ImageFolder(dataset, transform, fuse=False)"
    elif job.takes_images:
        arguments += [*_either_loaders(advice, results, validating), workers]
        kind, dataset = "fmtbench.DataLoader", "fmtbench.ImageFolder(dataset, transform)"
    else:
        staged = _placement(advice, results, validating)
        scales = (job.scales_last or "pillow" in job.lines) and not staged
        body += ["*steps, normalize = transform"] * scales
        arguments += _either_loaders(advice, results, validating)
        arguments += _loaders_own(advice, results) + _steps(results, scales)
        kind, dataset = "fmtbench.Loader", "dataset"
    return _module(imports, transform, body + _call(kind, dataset, *arguments))


def _over_their_dataset(advice: Advice, results: Results, validating: bool) -> str:
    case, lines = advice.choice.case, results.job.lines["dataset"]
    lines += f"\n{_STILL_RANDOM.format('Dataset')}" * validating
    arguments = [f"dataset({_in_copy(advice, 'source')})", f"batch_size={results.data.batch_size}"]
    arguments += [f"shuffle={not validating}", f"num_workers={case.trials[0].workers}"]
    if not results.job.stacks:
        arguments.append("collate_fn=list")
        lines += "\n# Its items do not stack. Put your own collate function in place of list."
    if case.reader == DROP_IN:
        arguments += _device(results, told=True) + _placement(advice, results, validating)
        return _module(["import fmtbench"], lines, _call("fmtbench.DataLoader", *arguments))
    arguments += ["pin_memory=True"] * _has_gpu(results)
    if case.reader == EXEC:
        arguments.append("fuse='all'")
        return _module(["import fmtbench"], lines, _call("fmtbench.DataLoader", *arguments))
    return _module(["import torch"], lines, _call("torch.utils.data.DataLoader", *arguments))


def image_settings(results: Results, size: str | None) -> dict[str, str]:
    """What `convert` or `open` must be told to read the source as the run did."""
    size = size or results.data.size
    chosen = {"size": size, "fit": size and results.settings["fit"]}
    chosen |= {"mode": results.settings["mode"]} | results.settings["source_options"]
    return {n: value for n, value in chosen.items() if value not in (None, "stretch")}


def _transform(results: Results, validating: bool) -> str:
    lines = results.job.lines
    if validating and "transform" in lines:
        still = f"{lines['transform']}\n{_STILL_RANDOM.format('transform')}"
        return lines.get("validation", still)
    return lines.get("transform", "")


def _module(imports: list[str], lines: str, body: list[str]) -> str:
    function = "\n    ".join(["def make_loader(path):", *body])
    imports = ["import os"] * ("os.path.join(path" in function) + imports
    return "\n".join([*imports, *filter(None, [lines]), "", function, ""])


def _call(function: str, *arguments: str) -> list[str]:
    return [f"return {function}(", *(f"    {argument}," for argument in arguments), ")"]


def _path(*parts: str) -> str:
    inside = [repr(part) for part in parts if part not in ("", ".")]
    joined = f"os.path.join({', '.join(['path', *inside])})" if inside else "path"
    # The source may be a file, from which no path leads up.
    return f"os.path.normpath({joined})" if any(".." in part for part in inside) else joined


def _dataset(advice: Advice, results: Results, split: str) -> tuple[str, list[str]]:
    case, copy = advice.choice.case, advice.choice.copy
    opening: dict[str, object] = {"reader": case.reader} if case.reader != "direct" else {}
    opening |= case.options
    alone = results.data.split_paths.get(split, split)
    if not advice.converts:
        return _path(alone), _arguments(opening | image_settings(results, None))
    if case.format == FOLDER:
        settings = image_settings(results, None).items()
        opening |= {n: value for n, value in settings if n not in ("size", "fit", *copy.places)}
        moved = [f"{name}={_in_copy(advice, name)}" for name in copy.places if name != "source"]
        return _in_copy(advice, "source", alone), _arguments(opening) + moved
    if copy.path is None:
        return _path(split, case.format), _arguments(opening)
    path = copy.path if split == results.data.split else copy.validation_path or copy.path
    within = os.path.relpath(path, results.settings["source"])
    return _path(within), _arguments(opening | results.settings["source_options"])


def _in_copy(advice: Advice, name: str, split: str = "") -> str:
    return _path(FOLDER, advice.choice.copy.places[name], split) if advice.converts else "path"


def _has_gpu(results: Results) -> bool:
    return bool(results.machine["device"] != "cpu")


def _either_loaders(advice: Advice, results: Results, validating: bool) -> list[str]:
    case, fed = advice.choice.case, feeding(advice.choice, results)
    # Loose files have no blocks.
    arguments = [
        f"shuffle={not validating and ('global' if case.format == FOLDER else case.shuffle)!r}"
    ]
    reuse = fed[-1].reuse if fed and fed[-1].utilisation >= BUSY_ENOUGH else case.reuse
    arguments += [f"reuse=fmtbench.Reuse({reuse})"] * (reuse > 1 and not validating)
    arguments += _device(results, told=results.job.takes_images)
    return arguments + _placement(advice, results, validating)


def _placement(advice: Advice, results: Results, validating: bool) -> list[str]:
    """Validation keeps the CPU's pixels, so that its scores do not depend on the GPU."""
    staged = any(each.process_on == "device" for each in feeding(advice.choice, results))
    return ["process_on='device'"] * (staged and not validating)


def _device(results: Results, told: bool) -> list[str]:
    """DataLoader leaves batches on the CPU unless it is `told`."""
    device = results.settings.get("device", "auto")
    return [f"device={device!r}"] * (device != "auto" or (told and _has_gpu(results)))


def _loaders_own(advice: Advice, results: Results) -> list[str]:
    case, trial, given = advice.choice.case, advice.choice.case.trials[0], dict[str, object]()
    if advice.choice.copy.path and results.data.size:
        given["size"] = results.data.size
    if case.reader == "library":
        executor = "thread" if trial.executor == "thread" else "process"
        given |= {"workers": trial.workers, "executor": executor}
    return _arguments(given)


def _steps(results: Results, scales: bool) -> list[str]:
    """Pixels cross to a GPU as bytes, and become floats there."""
    pairs = "lambda batch, _: (batch['image'], batch['label'])"
    on_device = ["normalize"] * scales + [pairs] * results.job.pairs
    arguments = [f"transform={'steps' if scales else 'transform'}"] * bool(results.job.transform)
    return arguments + [f"batch_transform=[{', '.join(on_device)}]"] * bool(on_device)


def _arguments(values: dict[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]
