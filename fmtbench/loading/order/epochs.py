"""Where a loader stands: which epoch the next pass takes, and which of its batches."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from fmtbench.core.errors import UsageError, require_whole
from fmtbench.loading.order.plan import Plan
from fmtbench.loading.order.planner import Planner
from fmtbench.loading.order.ranks import Ranks, agreed_seed, in_process_group
from fmtbench.loading.order.user_sampler import EpochWatcher
from fmtbench.loading.reuse.schedule import Unshuffling

STATE_VERSION = 2
_ORDER = "order (sampler, weights, pairs, batch sizes or capacity)"

# Gives the batches of a plan, from one number on.
Run = Callable[[Plan, int], Generator[Any, None, None]]


@dataclass(frozen=True)
class Progress:
    """The batches of an epoch that have been handed out: all before `first`, and those `ahead`."""

    first: int = 0
    ahead: frozenset[int] = frozenset()

    def after(self, number: int) -> "Progress":
        if number == self.first and not self.ahead:
            return Progress(number + 1)
        first, ahead = self.first, self.ahead | {number}
        while first in ahead:
            first, ahead = first + 1, ahead - {first}
        return Progress(first, ahead)

    def left(self, total: int) -> Iterator[int]:
        return (number for number in range(self.first, total) if number not in self.ahead)

    def __len__(self) -> int:
        return self.first + len(self.ahead)


class Epochs:
    """Each pass takes a new epoch, unless it resumes one, or the pass before was only a look.

    A look is a pass that is left after one batch. One rank alone may have taken it, so among
    several ranks it leaves the epoch as it is, and the next pass opens with the following batch.
    """

    def __init__(
        self,
        planner: Planner,
        identity: Callable[[], dict[str, Any]],
        follows_group: bool,
        sampler: object,
        follows_torch: bool = False,
    ) -> None:
        """`identity` is what else saved state must match. The user may set `sampler`'s epoch."""
        self.planner, self._identity = planner, identity
        self._awaits_group = follows_group and not in_process_group()
        # Such a seed is taken when the order is first used, since scripts may seed torch late.
        self._follows_torch = self._awaits_seed = follows_torch
        self._watcher = EpochWatcher(sampler)
        self._planned: tuple[Planner, Plan] | None = None
        self._begin(0)

    def _begin(self, epoch: int, chosen: bool = False) -> None:
        self._epoch, self._progress, self._resuming = epoch, Progress(), False
        # The progress at the start of the last pass, which also stands for that pass.
        self._opened: Progress | None = None
        # An epoch that the user chose is not moved by the first look at it.
        self._looks, self._looks_alone = -chosen, 0
        if self.planner.earlier:
            self.planner = replace(self.planner, earlier=())

    @property
    def epoch(self) -> int:
        self._follow()
        return self._epoch

    @property
    def resumes_after(self) -> int:
        """How many batches of its epoch the next pass will not repeat."""
        self._follow()
        return self._resuming * (len(self._progress) + sum(n for _, n in self.planner.earlier))

    @property
    def plan(self) -> Plan:
        epoch, known = self.epoch, self._planned
        if known is None or known[0] is not self.planner or known[1].seeds.epoch != epoch:
            known = self._planned = self.planner, self._plan(self.planner, epoch)
        return known[1]

    @property
    def final_plan(self) -> Plan:
        """As `plan`, whose order may still change with torch's seed."""
        self._follow()
        if self._awaits_seed:
            self._awaits_seed, planner = False, self.planner
            seed, own = torch.initial_seed(), None
            if planner.ranks.world_size > 1 and not planner.in_order:
                # With no process group, ranks have no way to tell each other their seeds.
                agreed = agreed_seed(f"{planner.count} {planner.shuffle}")
                seed, own = (0, seed) if agreed is None else (agreed, None)
            self.planner = replace(planner, seed=seed, own_seed=own)
        return self.plan

    def _plan(self, planner: Planner, epoch: int) -> Plan:
        try:
            return planner.plan(epoch)
        finally:
            self._watcher.note(ours=planner.sampler_epoch is None)

    def _follow(self) -> None:
        """Catch up with a process group that has been made, and with the user's sampler."""
        if self._awaits_group and in_process_group():
            self._awaits_group, before = False, self.planner.division.world_size
            ranks = Ranks.of(None, None, self.planner.ranks.uneven)
            self.planner = replace(self.planner, ranks=ranks)
            if self._resuming:
                self._divide_rest(before)
            else:
                self._awaits_seed = self._follows_torch
                if self._looks_alone:
                    self._begin(self._epoch - self._looks_alone)
        chosen = self._watcher.chosen()
        if chosen is not None and not (self._resuming and chosen == self.planner.sampler_epoch):
            self._choose(chosen)
            if self.planner.has_sampler:
                self.planner = replace(self.planner, sampler_epoch=chosen)
            self._watcher.note(ours=not self.planner.has_sampler)

    def set_epoch(self, epoch: int) -> None:
        require_whole("epoch", epoch, 0)
        self._follow()
        if self.planner.sampler_epoch is not None and not (self._resuming and epoch == self._epoch):
            self.planner = replace(self.planner, sampler_epoch=None)
        self._choose(int(epoch))

    def _choose(self, epoch: int) -> None:
        if epoch != self._epoch or not self._resuming:
            self._begin(epoch, chosen=True)

    def batches(self, run: Run) -> Generator[tuple[Plan, int, Any], None, None]:
        """One pass, with each batch's plan and number. Its epoch is settled at the first batch."""
        self._leave_last_pass()
        plan, self._resuming = self.final_plan, False
        opened = self._opened = replace(self._progress)
        left = opened.left(len(plan.sizes))
        opening = next(islice(left, self._looks, None)) if self._looks > 0 else None
        with closing(_numbered(run, plan, opened, opening)) as numbered:
            for number, batch in numbered:
                # An earlier pass that is still open no longer moves the position.
                if self._opened is opened:
                    self._progress = self._progress.after(number)
                yield plan, number, batch
        if self._opened is opened:
            self._begin(self._epoch + 1)

    def _leave_last_pass(self) -> None:
        epoch, opened = self.epoch, self._opened
        if opened is None or len(self._progress) == len(opened):
            return
        left = len(self.plan.sizes) - len(opened)
        if len(self._progress) > len(opened) + 1 or max(self._looks, 0) + 1 >= left:
            self._begin(epoch + 1)
        elif self._looks == 0 and not opened and self.planner.division.world_size == 1:
            looks_alone = self._looks_alone + 1
            self._begin(epoch + 1)
            self._looks_alone = looks_alone
        else:
            self._progress = opened
            self._looks += self._looks < 0 or self._is_shuffled()

    def _is_shuffled(self) -> bool:
        if not self.planner.has_sampler:
            return self.planner.shuffle is not None
        ours = self.plan.fetch.indices
        return not np.array_equal(ours, self._plan(self.planner, self._epoch + 1).fetch.indices)

    def state_dict(self) -> dict[str, Any]:
        plan, planner = self.final_plan, self.planner
        return {
            "version": STATE_VERSION,
            "own_seed": planner.own_seed,
            "epoch": self._epoch,
            "batch": self._progress.first,
            "ahead": sorted(self._progress.ahead),
            "sampler_epoch": planner.sampler_epoch,
            "world_size": planner.ranks.world_size,
            "divided_among": planner.division.world_size,
            "earlier": [*map(list, planner.earlier)],
        } | self._settings(planner, plan)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or not {"epoch", "batch", "world_size"} <= state.keys():
            raise UsageError("This is not the result of a loader's state_dict().")
        require_known_version(state)
        for name in ("epoch", "batch", "world_size"):
            require_whole(f"The saved {name}", state[name], int(name == "world_size"))
        self._follow()
        earlier = tuple((int(world), int(batches)) for world, batches in state.get("earlier", ()))
        planner = replace(self.planner, earlier=earlier, sampler_epoch=state.get("sampler_epoch"))
        if self._follows_torch:
            planner = replace(planner, seed=state.get("seed", 0), own_seed=state.get("own_seed"))
        now = planner.division.world_size
        same_group = state["world_size"] == planner.ranks.world_size
        then = int(state.get("divided_among") or (now if same_group else state["world_size"]))
        # A launcher has said that there are ranks, so their number may yet be the saved one.
        if then != now and not (self._awaits_group and "WORLD_SIZE" in os.environ):
            planner.require_elastic(then)
        saved = self._plan(planner if then == now else planner.on_rank(0, then), state["epoch"])
        settings = self._settings(planner, saved)
        outdated = state["version"] == 1 and _order_has_changed(state, settings, planner)
        # The default of `uneven` is another now, and on one rank it changes nothing.
        ignored = {"uneven"} if outdated or then == now == 1 else set()
        ignored |= {"dataset", _ORDER} if outdated else set()
        require_same(state, {name: settings[name] for name in settings if name not in ignored})
        self.planner, self._awaits_seed = planner, False
        self._begin(state["epoch"], chosen=True)
        if outdated:
            warnings.warn(
                "This state was saved by fmtbench 0.1, whose order was different, so epoch "
                f"{state['epoch']} starts again from its first batch.",
                stacklevel=3,
            )
            return
        self.planner, self._resuming = planner, True
        self._progress = Progress(state["batch"], frozenset(state.get("ahead", ())))
        self._divide_rest(then)

    def _divide_rest(self, world_size: int) -> None:
        """Of an epoch whose progress was counted on this many ranks."""
        earlier, now = self.planner.earlier, self.planner.division.world_size
        if world_size == now:
            return
        if self._progress.first:
            earlier, self._progress = (*earlier, (world_size, self._progress.first)), Progress()
        elif earlier and earlier[-1][0] == now:
            earlier, self._progress = earlier[:-1], Progress(earlier[-1][1])
        self.planner = replace(self.planner, earlier=earlier)

    def _settings(self, planner: Planner, plan: Plan) -> dict[str, Any]:
        return {
            **self._identity(),
            "seed": int(planner.seed),
            "shuffle": planner.shuffle,
            "batch_size": "varying" if callable(planner.batch_size) else int(planner.batch_size),
            "reuse": int(planner.reuse.times) if planner.reuse else 1,
            "drop_last": bool(planner.drop_last),
            "uneven": planner.ranks.uneven,
            "keep_length": bool(planner.reuse and planner.reuse.keep_length),
            _ORDER: plan.digest,
        }


def _order_has_changed(state: dict[str, Any], settings: dict[str, Any], planner: Planner) -> bool:
    """Since version 1, under which ranks divided some orders otherwise."""
    divided_otherwise = state["world_size"] > 1 and (planner.in_order or planner.reuse is not None)
    compared = (name for name in ("dataset", _ORDER) if name in settings)
    return divided_otherwise or any(state.get(name) != settings[name] for name in compared)


def require_known_version(state: dict[str, Any]) -> None:
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise UsageError(
            f"The saved state has version {state.get('version')!r}, and this fmtbench reads up to "
            f"version {STATE_VERSION}. Upgrade fmtbench."
        )


def require_same(state: dict[str, Any], settings: dict[str, Any]) -> None:
    for name, ours in settings.items():
        if state.get(name) != ours:
            raise UsageError(
                f"The saved state is for another {name}: {state.get(name)!r}, where this loader "
                f"has {ours!r}. Build the loader as it was, or begin an epoch afresh with "
                "set_epoch()."
            )


def _numbered(
    run: Run, plan: Plan, done: Progress, opening: int | None
) -> Generator[tuple[int, Any], None, None]:
    if opening is not None:
        with closing(run(plan, opening)) as batches:
            batch = next(batches)
        yield opening, batch
    with closing(run(plan, done.first)) as batches:
        for number, batch in enumerate(batches, done.first):
            if number != opening and number not in done.ahead:
                yield number, batch


class EpochSampler:
    """`loader.sampler`, where frameworks look for `set_epoch`. It stands for any given sampler."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)

    @property
    def epoch(self) -> int:
        return self._epochs.epoch

    def __len__(self) -> int:
        return len(self._epochs.plan.fetch.indices)

    def __iter__(self) -> Iterator[int]:
        """This rank's samples, in the order in which they are read, or if unshuffled, delivered."""
        plan = self._epochs.final_plan
        order = plan.schedule.positions if isinstance(plan.schedule, Unshuffling) else slice(None)
        return map(int, plan.fetch.indices[order])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._epochs.planner.sampler, name)
