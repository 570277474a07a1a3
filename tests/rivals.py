"""Two writers, or a writer and a reader, that meet at every step. On a disk or in a bucket."""

import itertools
import sys
import threading
from contextlib import contextmanager

import pytest
from helpers import picture, save

import fmtbench
from fmtbench.conversion import leases
from fmtbench.conversion.verify import damage_in
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.stores import store_at


class Scene:
    """The first writer is given a folder of splits, and the second the folder of one split."""

    def __init__(self, out, folder, patch):
        self.out, self.folder, self.patch, self._takes = out, folder, patch, itertools.count()
        patch.setattr(leases, "PULSE_SECONDS", 0.02)
        patch.setattr("fmtbench.core.processes.can_fork", lambda: False)  # For speed alone.
        self.keys = {}
        for number, who in enumerate(["old", "first", "second"]):
            self.keys[who] = {f"ant/{who}.png", f"bee/{who}.png"}
            for seed, key in enumerate(sorted(self.keys[who]), 10 * number):
                save(folder / who / "train" / key, picture(seed, 4, 4))
            save(folder / who / "val/ant" / f"{who}.png", picture(99 + number, 4, 4))

    def write(self, who, action, out, **options):
        source = self.folder / who
        if who == "second":
            source, out = source / "train", out / "train"
        with self.patch.context() as machine:
            machine.setenv("XDG_CACHE_HOME", str(self.folder / f"cache of {who}"))
            machine.setattr(leases, "_machine", lambda: who.encode().hex().ljust(12, "0"))
            options |= {"formats": "hdf5", "size": 4, "workers": 1}
            fmtbench.convert(
                source, out, **options, **{action: True} if action != "convert" else {}
            )

    def fresh(self, action):
        out = self.out / str(next(self._takes))
        if action != "convert":
            self.write("old", "convert", out)
        return out

    def holds(self, out):
        assert damage_in(out / "train/hdf5") == []
        with fmtbench.open(out / "train/hdf5") as dataset:
            assert len([*dataset]) == len({*dataset.keys})
            return {*dataset.keys}

    def after(self, *writes):
        keys = set()
        for who, action in writes:
            keys = self.keys[who] | (keys if action == "append" else set())
        return keys

    def assert_tidy(self, out):
        store = store_at(out / "train")
        if isinstance(store, Bucket):
            found = {*store.listing()}
        else:
            found = {str(p.relative_to(store.folder)) for p in store.folder.rglob("*")} - {"hdf5"}
        names = ["fmtbench.json", *(f.name for f in store_at(out / "train/hdf5").manifest().files)]
        assert found == {f"hdf5/{name}" for name in names}

    def second_is_refused(self, first, second):
        out, refusals = self.fresh(first), []

        def intrude(*_):
            if not refusals:
                with pytest.raises(fmtbench.DatasetError, match="Another conversion is writing"):
                    self.write("second", second, out)
                refusals.append(True)

        self.write("first", first, out, progress=intrude)
        assert refusals
        assert self.holds(out) == self.after(("old", "convert"), ("first", first))
        self.assert_tidy(out)

    @contextmanager
    def interrupted(self, steps, moment, action):
        """Calls `action` before that many calls of the `steps`. Gives a list of its result."""
        calls, results, busy = itertools.count(), [], threading.Event()

        def wrapped(real):
            def step(*arguments, **options):
                if not busy.is_set() and next(calls) == moment:
                    busy.set()
                    results.append(action())
                return real(*arguments, **options)

            return step

        with self.patch.context() as patch:
            for owner, name in steps:
                patch.setattr(owner, name, wrapped(getattr(owner, name)))
            yield results

    def stall_at_each(self, steps, first, second, stride=1):
        """The second writer takes over and finishes, and then the first wakes."""
        self.patch.setattr(leases, "SILENCE_SECONDS", 0)
        self.patch.setattr(leases.Lease, "_beat_until", lambda *_: None)
        outcomes = set()
        for moment in itertools.count(0, stride):
            out = self.fresh(first)

            def succeeds(who, action, out=out):
                try:
                    self.write(who, action, out)
                except fmtbench.DatasetError as error:
                    assert "Move it away" not in str(error) and "damaged" not in str(error)
                    return False
                return True

            with self.interrupted(steps, moment, lambda: succeeds("second", second)) as rival:
                won = succeeds("first", first)
            if not rival:
                break
            old, ours, theirs = ("old", "convert"), ("first", first), ("second", second)
            # A writer that fails may have finished one split.
            orders = [(ours, theirs), (theirs, ours), *[(theirs,)] * (not won)]
            allowed = [self.after(old, *each) for each in (orders if rival[0] else [(ours,)])]
            assert self.holds(out) in allowed, moment
            outcomes.add(won)
        return outcomes

    def write_at_each(self, steps, action):
        """Returns the different things that a reader saw."""
        seen = set()
        for moment in itertools.count():
            out = self.fresh(action)
            with self.interrupted(
                steps, moment, lambda o=out: self.write("second", action, o)
            ) as w:
                dataset = fmtbench.open(out / "train/hdf5")
            if w and action == "overwrite" and dataset.fingerprint != self._fingerprint(out):
                continue  # It was open already, and reading says that it was replaced.
            assert len([*dataset]) == len(dataset.keys) == len(dataset.labels)
            seen.add(frozenset(dataset.keys))
            assert {*dataset.keys} in (self.keys["old"], self.holds(out))
            if not w:
                break
        return seen

    def _fingerprint(self, out):
        return store_at(out / "train/hdf5").manifest().fingerprint

    def kill_then_write(self):
        """The killed writer ran on another machine, so only its silence tells."""
        out = self.fresh("append")
        with self.patch.context() as killed:
            for kind in (leases.DiskLease, leases.BucketLease):
                killed.setattr(kind, "_remove", lambda *_: None)
            killed.setattr("fmtbench.conversion.assemble.Assembly.complete", lambda *_: sys.exit())
            with pytest.raises(SystemExit):
                self.write("first", "append", out)
        self.patch.setattr(leases, "SILENCE_SECONDS", 0.2)
        self.write("second", "append", out)
        self.write("first", "append", out)
        assert self.holds(out) == set().union(*self.keys.values())
        self.assert_tidy(out)
