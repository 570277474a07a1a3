"""What `exec` says as the script ends."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fmtbench.compat.profile import Split
from fmtbench.compat.script import settings
from fmtbench.compat.script.ledger import Entry
from fmtbench.core.resources import usable_cores
from fmtbench.core.text import counted, printable

# A loop that waits less than this share of its time has little to gain.
_LITTLE = 0.05
_LEAST_BATCHES, _MOST_WORKERS = 3, 16
# About the share of the time of torchvision's and timm's steps, and of Pillow's decoding before
# them, that fusing saves. Then that of decoding which smaller files save.
_FUSING_SAVES, _SMALLER_SAVES = 0.55, 0.5
# A file that decodes faster than this is about as small as a model needs.
_SMALL_FILE_SECONDS = 0.0005
_FUSED_LIBRARIES = {"torchvision", "timm"}
_KINDS = ("reading", "decoding", "augmenting", "other code")


class _Loader:
    """All that its ranks and workers have noted."""

    def __init__(self, entries: list[Entry]) -> None:
        self.last = {name: value for entry in entries for name, value in entry.items()}
        self.sums = Counter[str]()
        self.unfused = Counter[tuple[str, str]]()
        for entry in entries:
            self.sums.update({n: v for n, v in entry.items() if type(v) in (int, float)})
            self.unfused.update({(step, why): s for step, why, s in entry.get("unfused", ())})
        self.ranks = len({entry["pid"] for entry in entries if "pid" in entry})
        self.steps = [*dict.fromkeys(step for entry in entries for step in entry.get("steps", ()))]
        self.libraries = {name for entry in entries for name in entry.get("libraries", ())}
        split = Split(*map(sum, zip(*(e["split"] for e in entries if "split" in e), strict=True)))
        self.shares = Split(*(seconds / split.total for seconds in split)) if split.total else None
        self.waited = self.sums["waited"] / (self.sums["looped"] or 1)


def report(entries: list[Entry], cores: int | None = None) -> str:
    by_name = defaultdict[str, list[Entry]](list)
    for entry in entries:
        by_name[entry["name"]].append(entry)
    loaders = {name: own for name, each in by_name.items() if (own := _Loader(each)).ranks}
    rank = os.environ.get("RANK")
    title = "fmtbench" + (f", rank {rank}" if rank else "")
    if not loaders:
        return f"{title}: the script used no DataLoader of torch's, so nothing was changed.\n"
    lines = [""]
    for name, loader in loaders.items():
        lines.append(f"{title}: {name}")
        for label, text in _rows(loader, cores or usable_cores()):
            indents = {"initial_indent": f"  {label:<10}", "subsequent_indent": " " * 12}
            options: dict[str, Any] = indents | {"break_on_hyphens": False}
            lines += textwrap.wrap(text, 100, break_long_words=False, **options)
    return printable("\n".join(lines)) + "\n"


def _rows(loader: _Loader, cores: int) -> Iterator[tuple[str, str]]:
    sums, last, ranks = loader.sums, loader.last, loader.ranks
    size = counted(round(sums["batches"] / ranks), "batch", "batches")
    size += f" of {last['size']}" if last["size"] else ""
    size += f", {counted(last['workers'], 'worker')}" + f", on each of {ranks} ranks" * (ranks > 1)
    yield "loaded", size
    first = f"after {sums['first'] / ranks:,.1f} s for the first batch"
    yield "waited", f"{loader.waited:.0%} of {sums['looped'] / ranks:,.1f} s, {first}"
    if sums["samples"]:
        shares = zip(_KINDS, loader.shares or (), strict=False)
        parts = ", ".join(f"{kind} {share:.0%}" for kind, share in shares)
        each = f"{1000 * sums['seconds'] / sums['samples']:,.2f} ms"
        yield "a sample", f"{each}: {parts}" if parts else each
    if last["unchanged"]:
        yield "fused", f"nothing: the loader is torch's, since {last['unchanged']}"
    else:
        lines = [line for steps in loader.steps for line in steps.splitlines()]
        for number, line in enumerate(lines or ["nothing: it ran no step of torchvision or timm"]):
            yield "" if number else "fused", line
        if last["delegated"]:
            yield "workers", f"torch's, since {last['delegated']}"
    yield "next", _next_step(loader, cores)


def _next_step(loader: _Loader, cores: int) -> str:
    if loader.sums["batches"] < _LEAST_BATCHES * loader.ranks:
        return "Too few batches to tell. Run it for longer."
    if loader.waited < _LITTLE:
        return "Nothing. The loop hardly waits for data."
    return max(_steps(loader, cores))[1]


def _steps(loader: _Loader, cores: int) -> Iterator[tuple[float, str]]:
    """Each with about the share of the wait that it would save."""
    sums, last, shares = loader.sums, loader.last, loader.shares
    yield 0.1, "No one cause stands out. `fmtbench run DATA` measures what else would help."
    workers, passes = last["workers"], sums["passes"] / loader.ranks
    ranks = max(loader.ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    spare = min(_MOST_WORKERS, cores // ranks)
    # What a wait is made of, besides the starts of passes and the making of samples, is handing
    # batches over. Workers only add to that.
    working = sums["seconds"] > 0.3 * (sums["waited"] - sums["starting"])
    steady = 1 - sums["starting"] / sums["waited"]
    if working and max(1, workers) < spare:
        yield (
            steady * (1 - max(1, workers) / spare),
            f"Raise num_workers from {workers} to {spare}.",
        )
    if workers and passes > 1 and not last["kept"]:
        yield (
            (1 - steady) / 2,
            "Pass persistent_workers=True, since much of the wait is for new workers.",
        )
    if shares is None:
        return
    if settings.observing and loader.libraries & _FUSED_LIBRARIES:
        # It comes first, since it needs no change.
        saved = _FUSING_SAVES * (shares.decoding + shares.augmenting)
        yield saved + (saved > 0.3), "Run it without --observe, which fuses its transform."
    if loader.unfused:
        (step, why), seconds = loader.unfused.most_common(1)[0]
        share = min(1.0, seconds / sums["seconds"])
        text = f"Replace {step} with a step that is fused, or make it faster: it takes {share:.0%}"
        yield steady * share * _FUSING_SAVES, f"{text} of a sample, and is not fused since {why}."
    large = shares.decoding * sums["seconds"] > _SMALL_FILE_SECONDS * sums["samples"]
    foreign = sorted(loader.libraries - _FUSED_LIBRARIES - {"fmtbench"})
    if foreign and not loader.unfused and not loader.steps:
        text = (
            f"Use torchvision's steps, which are fused. {foreign[0]} takes {shares.augmenting:.0%}."
        )
        yield steady * shares.augmenting * _FUSING_SAVES * (shares.augmenting > 0.5), text
    yield (
        steady * shares.decoding * _SMALLER_SAVES * large,
        f"Make the files smaller, since decoding takes {shares.decoding:.0%}. `fmtbench convert "
        "DATA OUT --format folder --size N --fit shorter` writes a copy that this script reads as "
        "it is. That changes the pixels, so choose N no smaller than the transform needs.",
    )
    yield (
        steady * shares.reading * 0.8,
        f"Copy the data to a faster disk, or raise num_workers, since reading takes "
        f"{shares.reading:.0%}. `fmtbench run DATA` finds the format that this storage reads best.",
    )
    yield (
        steady * shares.rest * 0.5,
        f"Speed up the dataset's own code, which with collating takes {shares.rest:.0%}.",
    )
