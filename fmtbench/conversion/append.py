"""`convert --append`: the samples that a dataset lacks, as new shards behind its own.

The new shards are converted as a dataset of their own, whose index and manifest are then joined
to the earlier ones. No earlier shard is read or changed.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from fmtbench.conversion.execute import Progress
from fmtbench.conversion.joining import Earlier
from fmtbench.conversion.matching import absent
from fmtbench.conversion.names import SKIPPED, next_shard
from fmtbench.conversion.plan import Plan
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.staging import Staging, overtaken
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.core.coco import extras_of
from fmtbench.core.errors import DatasetError, SourceError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Field, Fields
from fmtbench.core.urls import Place
from fmtbench.formats import EVERY_FORMAT, with_option
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.labels import positions

PRESENT = "sample that is there already"
# The settings that may differ from one conversion to the next.
_FREE = ("formats", "keep_order", "seed", "shards")

# The manifest of each dataset, by split and by format.
Found = dict[str, dict[str, Manifest]]


def datasets_to_extend(staging: Staging, splits: Sequence[str], formats: Sequence[str]) -> Found:
    """Empty where the output is yet to be made, or a conversion has only half replaced it."""
    out = staging.out
    if staging.has_conversion() and staging.was_publishing():
        return {}
    if staging.manifest_at(out):
        raise UsageError(f"{out} is the dataset of one format. Append to the folder that holds it.")
    found = {
        split: {
            n: m for n in formats or EVERY_FORMAT if (m := staging.manifest_at(out / split / n))
        }
        for split in splits
    }
    if not any(found.values()) and not staging.holds_datasets():
        return {}
    for split, manifests in found.items():
        missing = [name for name in formats if name not in manifests]
        if missing or not manifests:
            place = out / split / (missing[0] if missing else "<format>")
            raise DatasetError(
                f"There is no dataset to append to at {place}. "
                "Give the formats and the splits that the output has. For one split, give its "
                "folder as the output."
            )
    return found


@contextmanager
def held(staging: Staging, found: Found) -> Iterator[Found]:
    """Keeps other writers out, and finds the datasets again, since one may have changed them."""
    with staging.locked([staging.out / split / name for split in found for name in found[split]]):
        found = {s: datasets_to_extend(staging, [s], [*found[s]]).get(s, {}) for s in found}
        if not all(found.values()):
            raise overtaken(staging.out)
        yield found
        staging.keep = False


def append_to(
    found: Found,
    run: Transaction,
    splits: Mapping[str, Source],
    settings: Settings,
    given: Mapping[str, Any],
    progress: Progress,
) -> Conversion:
    """For datasets that are `held`. `given` are the user's own settings."""
    staging = run.staging
    classes = _classes(found, splits, staging.out)
    own = next(iter(splits.values())).classes
    if given["classes"] is not None and own != classes[: len(own)]:
        raise UsageError(f"{staging.out} numbers its classes otherwise. Leave out --classes.")
    total = Conversion(classes=classes)
    steps = defaultdict[str, list[tuple[dict[str, Earlier], Settings, Source]]](list)
    for split, source in splits.items():
        source.number_by(classes)
        _match_columns(source, next(iter(found[split].values())), staging.out / split)
        # A kill can leave one format ahead of the others, which then need other samples.
        alike = defaultdict[str, dict[str, Earlier]](dict)
        for name in found[split]:
            dataset = Earlier.at(staging.out / split / name)
            key = f"{split}/{name}".lstrip("/")
            total.datasets[key], total.sizes[key] = dataset.place, dataset.shard_bytes
            alike[dataset.manifest.fingerprint][name] = dataset
        for earlier in alike.values():
            first = next(iter(earlier.values()))
            inherited = _inherited(settings, given, first, tuple(earlier))
            plan = Plan.of(source, replace(inherited, shards=None), split, staging)
            _fitted(plan, first.manifest.fields)
            steps[split].append((earlier, inherited, source.take(absent(source, first))))
    # Only now, so that a refusal in any split leaves all as they were.
    for split, source in splits.items():
        results = []
        for earlier, inherited, new in steps[split]:
            result = Conversion()
            if len(new):
                step = Append(staging, run.skip_errors, False, False, run.workers, earlier)
                shards = settings.shards and min(settings.shards, len(new))
                result = step.convert({split: new}, replace(inherited, shards=shards), progress)
            result.left_out = source.left_out.copy()
            result.left_out[PRESENT] = len(source) - len(new)
            total.seconds += result.seconds
            total.shares |= result.shares
            total.sizes |= {key: total.sizes[key] + size for key, size in result.sizes.items()}
            results.append(result)
        most = max(results, key=lambda result: result.count)
        total.count += most.count
        total.skipped += most.skipped
        total.left_out += most.left_out
        total.recoloured += most.recoloured
        total.skipped_list = total.skipped_list or most.skipped_list
    return total


def _match_columns(source: Source, manifest: Manifest, place: Place) -> None:
    source.match_columns(manifest.headings)
    unknown = {n: own for n, own in source.headings.items() if n not in manifest.headings}
    kinds = [source.kinds[name] for name, own in unknown.items() for _ in own if name != "label"]
    if len(kinds) > len({*kinds}):
        warnings.warn(
            f"{place} has no record of its columns' headings, so those of {source.name} are taken "
            f"in their order: {', '.join(chain(*unknown.values()))}.",
            stacklevel=5,
        )


def _classes(found: Found, splits: Mapping[str, Source], out: Place) -> list[str]:
    """Those that the datasets have, and then the source's new ones."""
    lists = [manifest.classes for manifests in found.values() for manifest in manifests.values()]
    known = max(lists, key=len)
    if any(names != known[: len(names)] for names in lists):
        raise DatasetError(
            f"The datasets in {out} number their classes differently. Append to each by itself."
        )
    for source in splits.values():
        source.name_numerals(known)
    own = [*dict.fromkeys(name for source in splits.values() for name in source.classes)]
    if own and not known:
        raise SourceError(
            f"The source names classes, such as {own[0]!r}, and the dataset in {out} has none. "
            "Give a source that is laid out as the first was."
        )
    return known + [name for name, at in zip(own, positions(own, known), strict=True) if at < 0]


def _inherited(
    settings: Settings, given: Mapping[str, Any], earlier: Earlier, formats: tuple[str, ...]
) -> Settings:
    recorded, asked = earlier.manifest.settings, asdict(settings)
    kept = {name: recorded.get(name) for name in asked if name not in _FREE}
    for name in (name for name in kept if given.get(name) is not None):
        if asked[name] != kept[name]:
            flag = "--size and --fit" if name == "resize" else f"--{name.replace('_', '-')}"
            raise UsageError(
                f"{earlier.place} was converted with another {flag}: {kept[name] or 'none'}. "
                "Leave that out, and new samples are stored as the earlier ones were."
            )
    if not with_option("pickle_protocol").intersection(formats):
        kept["pickle_protocol"] = None
    return msgspec.convert(asked | kept | {"formats": formats}, Settings)


@dataclass
class Append(Transaction):
    """Adds one split's new samples to datasets that hold the same samples as each other."""

    # By format.
    earlier: dict[str, Earlier]

    def _begin(self, splits: Mapping[str, Source], settings: Settings) -> list[Plan]:
        staging, ((split, source),) = self.staging, splits.items()
        manifests = [dataset.manifest for dataset in self.earlier.values()]
        for dataset in self.earlier.values():
            staging.check_extension(dataset.place, dataset.manifest)
        plan = Plan.of(source, settings, split, staging)
        plan = replace(plan, found=_fitted(plan, manifests[0].fields))
        self._asked = self._request(settings) | {"earlier": [m.index.sha256 for m in manifests]}
        staging.keep = True
        # Finished shards serve the very same request, and any other has no use for them.
        self.resume = staging.has_work() and staging.read_plan()["asked"] == self._asked
        if self.resume:
            return [replace(plan, first=staging.read_plan()["first"][0])]
        staging.clear()
        plan = replace(plan, first=max(next_shard(manifests), staging.first_shard(plan.targets)))
        self._start_afresh([plan])
        return [plan]

    def _with_varying(self, plans: list[Plan], name: str, split: str, key: str) -> list[Plan]:
        shape = "x".join(map(str, plans[0].stored[name].shape or ()))
        raise SourceError(
            f"The {name} of {key} in {plans[0].source.name} is not {shape}, as all those in "
            f"{plans[0].out} are. Leave that sample out, or convert all the sources again."
        )

    def _publish(self, plans: Sequence[Plan]) -> Conversion:
        stats = [plans[0].receipt(number).stats() for number in range(len(plans[0].shards))]
        if not any(each.parts for each in stats):
            # Samples that were skipped before are new at every append, and may be all there is.
            return Conversion(skipped=sorted((k, why) for s in stats for k, why in s.skipped))
        return super()._publish(plans)

    def _prepare(self, staged: Path, target: Place) -> None:
        earlier = self.earlier[staged.name]
        if self.staging.manifest_at(target) != earlier.manifest:
            raise overtaken(target)
        # An append that was killed may have left the list out of the manifest.
        name = next((note.name for note in earlier.manifest.notes), SKIPPED)
        earlier.join(staged, self.staging.note_at(target, name))

    def _move(self, staged: Path, target: Place) -> None:
        try:
            self.staging.extend(staged, target)
        except DatasetError:
            self.staging.keep = False  # Some of the new shards are lost.
            raise


def _fitted(plan: Plan, stored: Fields) -> Fields:
    """The source's fields, set to give values that are stored as the earlier ones are."""
    # What only COCO has is left out or filled in, as the earlier samples have it.
    own = {n: f for n, f in plan.found.items() if n in stored or n not in extras_of(plan.found)}
    own = {name: stored[name] for name in extras_of(stored) if "boxes" in own} | own
    found = {
        name: replace(own[name], shape=field.shape if field.dense else None)
        for name, field in stored.items()
        if name in own
    }
    # The ids of a mask are widened to the earlier type, or refused one by one if they do not fit.
    found |= {n: replace(f, dtype=stored[n].dtype) for n, f in found.items() if f.kind == "mask"}
    ours = [*map(plan.settings.stored, (own | found).values())]
    if _described(ours) != _described([*stored.values()]):
        raise SourceError(
            f"{plan.source.name} gives {_described(ours)}, and {plan.out} holds "
            f"{_described([*stored.values()])}. Give a source and options like the first."
        )
    return found


def _described(fields: Sequence[Field]) -> str:
    return ", ".join(
        sorted(f"{f.name} ({f.encoding} {f.mode or f.kind}, {f.dtype})" for f in fields)
    )
