"""The ranks of a torchrun job, as the clients of one benchmark. Rank 0 leads."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from fmtbench.bench.trial.client import Order, Outcome, run_trial
from fmtbench.bench.trial.launcher import TrialError, Word, together
from fmtbench.core.errors import WorkerError

# The others wait for as long as rank 0 takes to make the data. A rank that dies closes its
# connections, which is noticed at once, so this only bounds a machine that falls silent.
_IDLE = timedelta(hours=12)
_SLACK_SECONDS = 60


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def machines() -> int:
    return max(1, world_size() // int(os.environ.get("LOCAL_WORLD_SIZE", world_size())))


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise WorkerError(
            "Another rank has died or cannot be reached, so the run has ended. See its output, "
            "then run again with --resume."
        ) from error


class Team:
    def __init__(self) -> None:
        with _contact():
            distributed.init_process_group("gloo", timeout=_IDLE)
            self._in_trial = distributed.new_group(timeout=_IDLE)
        self.rank = distributed.get_rank()

    def attempt(
        self, orders: Sequence[Order], timeout: float, at_meeting: Callable[[], None]
    ) -> list[Outcome]:
        self._tell((orders, timeout))
        return self._take_part(orders, timeout, at_meeting)

    def follow(self) -> None:
        """Take part in each trial until rank 0 has finished."""
        # Python cannot run a handler while this waits, and a follower has nothing to clean up.
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.SIG_DFL)
        while trial := self._tell(None):
            with suppress(TrialError):  # Rank 0 records it.
                self._take_part(*trial, lambda: None)  # type: ignore[call-arg]

    def dismiss(self) -> None:
        self._tell(None)

    def _tell(self, message: Any) -> Any:
        box = [message]
        with _contact():
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def _take_part(
        self, orders: Sequence[Order], timeout: float, at_meeting: Callable[[], None]
    ) -> list[Outcome]:
        def exchange(words: list[Word]) -> list[Word]:
            everyone = [Word()] * len(orders)
            with _contact():
                patience = timedelta(seconds=timeout + _SLACK_SECONDS)
                distributed.monitored_barrier(self._in_trial, patience)
                at_meeting()
                distributed.all_gather_object(everyone, words[0], self._in_trial)
            return everyone

        return together(run_trial, [orders[self.rank]], timeout, exchange)
