"""The ranks of a torchrun job, as the clients of one benchmark. Rank 0 leads."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from fmtbench.bench.trial.client import Outcome, run_trial
from fmtbench.bench.trial.launcher import Message, TrialError, run_together
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.core.errors import WorkerError

# The others wait for as long as rank 0 takes to make the data. A rank that dies closes its
# connections, which is noticed at once, so this only bounds a machine that falls silent.
_IDLE = timedelta(hours=12)
_SLACK_SECONDS = 60


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise WorkerError(
            "Another rank has died or cannot be reached, so the run has ended. See its output, "
            "then run again with --resume."
        ) from error


class TorchrunGroup:
    def __init__(self) -> None:
        with _reporting_lost_ranks():
            distributed.init_process_group("gloo", timeout=_IDLE)
            self._in_trial: Any = distributed.new_group(timeout=_IDLE)
        self.rank = distributed.get_rank()

    def attempt(
        self, specs: Sequence[TrialSpec], timeout: float, at_barrier: Callable[[], None]
    ) -> list[Outcome]:
        self._broadcast((specs, timeout))
        return self._take_part(specs, timeout, at_barrier)

    def follow(self) -> None:
        """Take part in each trial until rank 0 has finished."""
        # Python cannot run a handler while this waits, and a follower has nothing to clean up.
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.SIG_DFL)
        while trial := self._broadcast(None):
            with suppress(TrialError):  # Rank 0 records it.
                self._take_part(*trial, lambda: None)  # type: ignore[call-arg]

    def finish(self) -> None:
        self._broadcast(None)

    def _broadcast(self, message: Any) -> Any:
        box = [message]
        with _reporting_lost_ranks():
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def _take_part(
        self, specs: Sequence[TrialSpec], timeout: float, at_barrier: Callable[[], None]
    ) -> list[Outcome]:
        def exchange(messages: list[Message]) -> list[Message]:
            everyone = [Message()] * len(specs)
            with _reporting_lost_ranks():
                limit = timedelta(seconds=timeout + _SLACK_SECONDS)
                distributed.monitored_barrier(self._in_trial, limit)
                at_barrier()
                distributed.all_gather_object(everyone, messages[0], self._in_trial)
            return everyone

        return run_together(run_trial, [specs[self.rank]], timeout, exchange)
