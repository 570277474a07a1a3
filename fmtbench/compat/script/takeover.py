"""What stands in for torch's iterator, and what goes on around each batch that it makes.

The loader itself stays torch's, so the script sees no new attribute and no other order.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fmtbench.compat.delegating import Surroundings, Unfused, reason_to_delegate, torchs_iterator
from fmtbench.compat.script import ledger, settings
from fmtbench.compat.script.meter import meter_for
from fmtbench.compat.script.watch import Watch, watch_of


@dataclass
class _Watched(Surroundings):
    # Whether any `Compose` is fused, wherever it is kept.
    fuses: bool
    # The loader's, if it is measured, and `Meter.measuring`'s `skip`.
    name: str | None = None
    skip: int | None = None

    def prepare(self) -> None:
        if self.fuses:
            from fmtbench.compat.script import everywhere

            everywhere.prepare(self.name)

    @contextmanager
    def fetching(self, dataset: Any, count: int) -> Iterator[Unfused]:
        meter, unfused = self.name and meter_for(self.name), Unfused()
        with ExitStack() as stack:
            if meter:
                steps = partial(self._steps, dataset)
                unfused = stack.enter_context(meter.measuring(count, self.skip, steps))
            if self.fuses:
                from fmtbench.compat.script import everywhere

                stack.enter_context(everywhere.fusing(self.name, unfused))
            yield unfused

    def _steps(self, dataset: Any) -> list[str]:
        if not self.fuses:
            return []
        from fmtbench.compat.script import everywhere

        return everywhere.steps_of(self.name, dataset)


def _watched(loader: Any, watch: Watch, fuse: bool) -> _Watched:
    # Each pass may start new workers, whose profiling would add up over many short epochs.
    profiles = not watch.passes & (watch.passes + 1) or not loader.num_workers
    try:
        several = len(loader._index_sampler) > 2 * max(1, loader.num_workers)
    except Exception:
        several = True
    return _Watched(fuse, watch.name, int(several) if profiles else None)


def surroundings_of(loader: Any, fuse: bool | str) -> Surroundings | None:
    """For one of fmtbench's own loaders, which `exec` watches too."""
    if ledger.is_open():
        fuses = fuse == "all" or (bool(fuse) and not settings.observing)
        around = _watched(loader, watch_of(loader), fuses)
    elif fuse == "all":
        around = _Watched(fuses=True)
    else:
        return None
    around.prepare()
    return around


def iterator_for(loader: Any, watch: Watch) -> Any:
    """None leaves the loader wholly to torch."""
    around = _watched(loader, watch, fuse=not settings.observing)
    if settings.observing:
        watch.unchanged = "it was only observed"
        return torchs_iterator(loader, False, around)
    try:
        import fmtbench.compat.iterator  # noqa: F401

        around.prepare()
    except Exception as error:
        watch.unchanged = f"fmtbench could not be loaded ({type(error).__name__}: {error})"
        return None
    watch.delegated = reason_to_delegate(loader)
    return taken_over(loader, settings.device, around)


def taken_over(loader: Any, device: str = "cpu", around: Surroundings | None = None) -> Any:
    """What `iter` gives for one of torch's loaders under `exec`."""
    from fmtbench.compat.iterator import OnOurWorkers, on_torchs_workers
    from fmtbench.compat.planning import Arrangement, Extras
    from fmtbench.loading.device import resolve
    from fmtbench.loading.notice import Notice

    class Silent(Notice):
        """The report says it, and a script may make errors of warnings."""

        def add(self, done: object) -> None:
            pass

    extras, around = Extras(resolve(device)), around or _Watched(fuses=True)
    if reason_to_delegate(loader) is not None:
        return on_torchs_workers(loader, extras, around)
    around.prepare()
    arrange = partial(Arrangement, extras=extras, plain=True)
    return OnOurWorkers(loader, extras, arrange, Silent(), around)
