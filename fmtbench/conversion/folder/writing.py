"""Making a copy, as a conversion whose shards are lots of files."""

import io
import json
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fmtbench.conversion.assemble import write_skipped
from fmtbench.conversion.execute import Progress
from fmtbench.conversion.folder import pictures
from fmtbench.conversion.folder.files import AS_IS, UPDATED, Files
from fmtbench.conversion.folder.record import Record, path_of
from fmtbench.conversion.folder.settings import CopySettings
from fmtbench.conversion.folder.tree import Tree
from fmtbench.conversion.leases import past_gate
from fmtbench.conversion.plan import ATTEMPT, Plan, ShardStats
from fmtbench.conversion.prepare import BadSampleError
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.shard import Finished, new_attempt
from fmtbench.conversion.staging import remove
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.core.columns import Array, spread
from fmtbench.core.errors import DatasetError, SourceError
from fmtbench.core.manifest import COPY_RECORD, COPY_SKIPPED, File, is_copy, write_atomically
from fmtbench.core.text import counted
from fmtbench.core.urls import Place
from fmtbench.formats import FOLDER
from fmtbench.sources.files.walk import is_litter
from fmtbench.sources.samples.base import Source

# A shard has at most this many files, and there are at least this many for the workers to share.
_SHARD_FILES, _LEAST_SHARDS = 1024, 32
_WEIGHED, _FLUSHED_AT_ONCE = 24, 16
_UNREADABLE = "unreadable"
_TOLD = {
    pictures.MASK: "Taken as masks, whose values are never blended",
    pictures.RECODED: "In another encoding under their old names, which Pillow and OpenCV read",
    pictures.FIRST_FRAME: "Animations, of which the copy has the first frame",
    UPDATED: "Rewritten to fit the copy",
    AS_IS: "Other files, copied as they are",
    _UNREADABLE: "Unreadable, and copied as they are since other files may count on them",
}


@dataclass(frozen=True, kw_only=True)
class CopyPlan(Plan):
    tree: Tree
    rules: CopySettings

    @cached_property
    def files(self) -> Files:
        return Files(self.tree, self.rules, Path(self.out, FOLDER))

    @cached_property
    def shards(self) -> list[Array]:
        count = len(self.source)
        usual = max(math.ceil(count / _SHARD_FILES), min(_LEAST_SHARDS, count // 16), 1)
        return np.array_split(np.arange(count), min(self.settings.shards or usual, count))

    def bytes_to_write(self) -> float:
        tree, sizes = self.tree, [0]
        for key in (tree.pictures[index] for index in spread(len(tree.pictures), _WEIGHED)):
            with suppress(SourceError, OSError):  # Its turn to be copied reports it.
                data = self.files.copied(key, True)[0]
                sizes.append(os.path.getsize(tree.top / key) if data is None else len(data))
        paths = filter(os.path.isfile, map(tree.top.joinpath, tree.others))
        whole = float(np.mean(sizes)) * len(tree.pictures) + sum(map(os.path.getsize, paths))
        return whole * len(self.unfinished()) / len(self.shards)

    def remove_unfinished(self) -> None:
        for attempt in self.staged.glob(f"{ATTEMPT}*"):
            remove(attempt)

    def accept(self, number: int, receipt: bytes, folder: str | None) -> None:
        attempt = self.staged / str(folder)
        for name in os.listdir(attempt):
            os.replace(attempt / name, self.staged / FOLDER / self.source.keys[int(name)])
        remove(attempt)
        write_atomically(self.receipt(number).path, receipt)


class Lot:
    """A shard of a copy. Its files have numbers for names until they are accepted."""

    def __init__(self, plan: CopyPlan, number: int) -> None:
        self.plan, self._indices = plan, plan.shards[number].tolist()
        self._staged = past_gate(plan.staged).absolute()

    def write(self, progress: Callable[[int], None]) -> Finished:
        plan, stats, written = self.plan, ShardStats(), []
        attempt = new_attempt(self._staged, plan.out)
        for done, index in enumerate(self._indices):
            progress(done)
            key, path = plan.source.keys[index], attempt / str(index)
            try:
                data, how = plan.files.copied(key, index >= len(plan.tree.others))
            except BadSampleError as error:
                if not plan.rules.skip_errors:
                    raise
                stats.skipped.append((key, str(error)))
                data, how = None, _UNREADABLE
                if not os.access(plan.tree.top / key, os.R_OK):
                    continue
            if data is None:
                shutil.copyfile(plan.tree.top / key, path)
            else:
                path.write_bytes(data)
            written.append((path.name, key, how))
        # Storage flushes many files at once for little more than one.
        with ThreadPoolExecutor(_FLUSHED_AT_ONCE) as pool:
            files = pool.map(partial(File.of, attempt), (name for name, _, _ in written))
            for file, (_, key, how) in zip(files, written, strict=True):
                stats.files.setdefault(how, []).append(asdict(replace(file, name=key)))
        receipt = io.BytesIO()
        np.savez(receipt, tally=np.frombuffer(json.dumps(vars(stats)).encode(), np.uint8))
        return receipt.getvalue(), attempt.name


@dataclass
class Copying(Transaction):
    tree: Tree
    rules: CopySettings

    def _plan(self, source: Source, settings: Settings, split: str) -> Plan:
        staged, out = self.staging.folder / "split-", self.staging.out
        return CopyPlan(
            source, settings, "", staged, out, False, {}, tree=self.tree, rules=self.rules
        )

    def _shard(self, plan: Plan, number: int, threads: int) -> Lot:
        assert isinstance(plan, CopyPlan)
        return Lot(plan, number)

    def _request(self, settings: Settings) -> dict[str, Any]:
        # The unreadable file that stopped a conversion may be skipped when it is resumed.
        own = asdict(self.rules) | {"skip_errors": None, "folders": len(self.tree.folders)}
        return {**json.loads(json.dumps(own)), **super()._request(settings)}

    def _finished(self, settings: Settings) -> Conversion | None:
        target = Path(self.staging.out, FOLDER)
        if not is_copy(target):
            return None
        record = Record.of(target)
        if (record.settings, record.source) != (self.rules, self._stamps[""]):
            return None
        return Conversion({FOLDER: target}, record.count, sizes={FOLDER: record.size})

    def _check(self, target: Place) -> None:
        copy, record = Path(target), Record(self.rules, "", 0, [], [], {}, [])
        if os.path.islink(copy) or (copy.exists() and not copy.is_dir()):
            return self.staging.check(copy, self.overwrite)
        if os.path.lexists(path_of(copy)):
            record = Record.of(copy)
        for name in record.strangers(copy):
            raise DatasetError(
                f"{copy} already exists and holds {name!r}, which fmtbench did not make and will "
                "not replace. Move it away, or choose another output folder."
            )
        if copy.exists() and not (self.overwrite or all(map(is_litter, os.listdir(copy)))):
            raise DatasetError(
                f"{copy} already exists. Pass --overwrite to replace it, or choose another folder."
            )
        return None

    def _write(self, plans: list[Plan], progress: Progress) -> list[Plan]:
        copy = plans[0].staged / FOLDER
        if not self.staging.is_published(copy, plans[0].out / FOLDER):
            # One by one, since making the parents would reopen a gate that was shut.
            for folder in self.tree.folders:
                (copy / folder).mkdir(exist_ok=True)
            for link, to in self.tree.links.items():
                with suppress(FileExistsError):
                    (copy / link).symlink_to(to)
            # Annotations that were written before must now leave a skipped image's size alone.
            for number, shard in enumerate(plans[0].shards) if self.skip_errors else ():
                if shard[0] < len(self.tree.others):
                    plans[0].receipt(number).path.unlink(missing_ok=True)
        return super()._write(plans, progress)

    def _publish(self, plans: Sequence[Plan]) -> Conversion:
        (plan,), made = plans, defaultdict[str, list[File]](list)
        staged, target = plan.staged / FOLDER, Path(plan.out, FOLDER)
        stats = [plan.receipt(number).stats() for number in range(len(plan.shards))]
        for how, own in (pair for each in stats for pair in each.files.items()):
            made[how] += msgspec.convert(own, list[File])
        skipped = sorted((key, why) for each in stats for key, why in each.skipped)
        if not (count := len(self.tree.pictures) - len({*self.tree.pictures} & {*dict(skipped)})):
            raise SourceError(f"No image of {plan.source.name} is readable. {skipped[0][1]}")
        # Where images stand alone, no list names one, and no mask is paired with it by its place.
        alone = made.pop(_UNREADABLE, []) if not (self.tree.others or made[pictures.MASK]) else []
        files = sorted(
            (file for each in made.values() for file in each), key=lambda file: file.name
        )
        absent = sorted({*dict(skipped)} - {file.name for file in files}) if skipped else []
        record = Record(
            self.rules, self._stamps[""], count, files, self.tree.folders, self.tree.links, absent
        )
        if not self.staging.is_published(staged, target):
            for file in alone:
                (staged / file.name).unlink(missing_ok=True)
            write_skipped(plan.staged, skipped, COPY_SKIPPED)
            write_atomically(plan.staged / COPY_RECORD, record.to_bytes())
            self._prepare(staged, target)
            (self.staging.folder / ".." / COPY_SKIPPED).unlink(missing_ok=True)
            self._move(staged, target)
        return Conversion(
            {FOLDER: target},
            count,
            skipped=skipped,
            left_out=self.tree.left_out,
            shares={FOLDER: 1.0},
            notes=_notes(made),
            sizes={FOLDER: record.size},
            skipped_list=target.with_name(COPY_SKIPPED) if skipped else None,
        )


def _notes(made: Mapping[str, list[File]]) -> list[str]:
    return [
        f"{told}: {counted(len(files), 'file')}, such as {files[0].name}."
        if len(files) > 3
        else f"{told}: {', '.join(file.name for file in files)}."
        for how, told in _TOLD.items()
        if (files := made.get(how))
    ]
