"""A short search for each library reader's best settings, and for the length of its trials."""

from collections.abc import Callable
from dataclasses import replace

from fmtbench import formats
from fmtbench.bench.results.file import Trial
from fmtbench.bench.settings import YOURS
from fmtbench.bench.trial.launcher import TrialError
from fmtbench.bench.trial.spec import Case, Setup, Sizing
from fmtbench.conversion.shard import CHUNK_BYTES, CHUNK_SAMPLES
from fmtbench.core.resources import usable_cores
from fmtbench.formats.base import STREAMS, StreamReader
from fmtbench.loading.workers.config import MOST_WORKERS

# Workers that keep this share of the cores busy leave nothing for more of them to gain.
_SATURATED = 0.9
# A stream's parts are read whole, so a trial that uses few samples of them must be longer.
_STREAM_LENGTHS = 3
# A trial with this share of the samples that it should have had still counts.
_NEARLY = 0.7
# In batches. On a slow disk, the rate that another case leads us to expect may be far too high.
_MOST_GUESSED = 24
# New workers lose about this long on their first batches of floats, whose memory is new too.
_START_SECONDS = 0.1
# After this many batches from each worker, their start weighs little.
_SETTLED_BATCHES = 6


class Search:
    """`attempt` runs a trial with some settings and some number of samples.

    With an `expected` rate, the first is of full length, so that it may count as a real one.
    """

    def __init__(
        self,
        case: Case,
        sizing: Sizing,
        seconds: float,
        attempt: Callable[[Setup, int], Trial],
        transforms: bool = False,
        expected: float = 0,
    ) -> None:
        self._case, self._sizing, self._attempt = case, sizing, attempt
        self._seconds, self._transforms, self._expected = seconds, transforms, expected
        self.tried: list[tuple[Setup, float]] = []
        self._trials: list[Trial] = []
        loose = case.reader == "direct" or case.copy.format == formats.FOLDER
        self._reader = None if loose else formats.load(case.copy.format).reader
        self._variants = self._reader.variants if self._reader and not case.copy.catalog else ()

    @property
    def best(self) -> tuple[Setup, float]:
        return max(self.tried, key=lambda each: each[1])

    def spare_trial(self, case: Case, samples: int) -> Trial | None:
        """One that is long enough to count, and was not picked from several for being fast."""
        if not self._transforms or case.warm or case.describe() != self._case.describe():
            return None
        long_enough = self._trials[0].fresh >= _NEARLY * samples
        return self._trials[0] if len(self.tried) == 1 and long_enough else None

    def run(self) -> None:
        if self._case.reader in ("direct", YOURS):
            # As users get it. The others have no default number of workers to speak of.
            self._try(Setup())
            return
        cores = min(usable_cores(), MOST_WORKERS)
        many = cores if self._case.warm else min(4 * cores, MOST_WORKERS)
        setups = [Setup(cores, "process"), Setup(many, "process")]
        # A transform is Python for each sample, which threads cannot run side by side.
        if not self._transforms:
            setups += [Setup(0, "thread"), *[Setup(many, "thread")] * (self._reader is not None)]
        if self._reader is not None and formats.load(self._case.copy.format).framework:
            # It has threads of its own, and each process would take seconds to import it.
            setups = [Setup(cores, "thread"), Setup(STREAMS, "thread"), Setup(0, "thread")]
        for setup in setups:
            self._try(setup)
            if self._transforms and self._busy_cores() >= _SATURATED * cores:
                return
        for options in self._variants[1:]:
            # Without readahead, say, more workers may be needed to keep storage busy.
            for setup in (self.best[0], Setup(many, "process")):
                self._try(replace(setup, options=dict(options)))
        # While latency is the limit, more workers keep paying.
        before = self.tried[0][1]
        while self.best[0].workers == many < MOST_WORKERS and self.best[1] > 1.5 * before:
            before, many = self.best[1], min(2 * many, MOST_WORKERS)
            self._try(replace(self.best[0], workers=many))

    def _try(self, setup: Setup) -> None:
        if any(setup == tried for tried, _ in self.tried):
            return
        wanted = self._seconds / 3
        first = min(self._expected * self._seconds, _MOST_GUESSED * self._sizing.batch_size)
        samples = self.samples_for(setup, self.best[1] * wanted / 2 if self.tried else first)
        try:
            trial = self._attempt(setup, samples)
            longer = self.samples_for(setup, trial.fresh_rate * wanted)
            if trial.seconds < wanted / 2 and longer > samples:
                trial = self._attempt(setup, longer)
        except TrialError as error:
            # One setting may run out of memory. Wrong data is wrong under any.
            if not self.tried or str(error).startswith("failed check"):
                raise
            self.tried.append((setup, 0.0))
        else:
            self.tried.append((setup, trial.fresh_rate))
            self._trials.append(trial)

    def _busy_cores(self) -> float:
        """With those that it would have used, had other programs left them."""
        used = (t.cpu_seconds + min(t.queued_seconds, t.others_seconds) for t in self._trials)
        return max(each / t.seconds for each, t in zip(used, self._trials, strict=True))

    @property
    def _fastest(self) -> Trial:
        return max(self._trials, key=lambda trial: trial.fresh_rate)

    @property
    def steady_rate(self) -> float:
        """Without the workers' start, which would make the real trials too short."""
        seconds = self._fastest.seconds
        return self.best[1] * seconds / max(seconds - _START_SECONDS, seconds / 2)

    def samples_of_a_trial(self, reuse: int) -> int:
        setup, rate = self.best[0], self.steady_rate if self._transforms else self.best[1]
        if self._transforms and reuse > 1:
            # The transform runs for each use, so the cores may allow fewer fresh samples.
            spare = usable_cores() / max(self._busy_cores(), 0.1)
            rate *= min(1, spare * self._case.reuse / reuse)
        wanted = rate * self._seconds
        if self._transforms:
            # Workers that share a core start one after another, which would fill a short trial.
            workers = self._fastest.workers
            settled = _SETTLED_BATCHES * workers * self._sizing.batch_size / reuse
            wanted = max(wanted, min(wanted * workers / usable_cores(), settled))
        return self.samples_for(setup, wanted, reuse)

    def samples_for(self, setup: Setup, wanted: float, reuse: int = 1) -> int:
        """Whole rounds of work for every worker, and at least two, or the tail would weigh."""
        workers = max(2, usable_cores() if setup.workers is None else setup.workers)
        batch, least = self._sizing.batch_size, 2
        # With reuse it is the delivered batches that make up the rounds.
        unit = batch * (-(-workers // reuse) if self._transforms else workers)
        if self._reader is not None and issubclass(self._reader, StreamReader):
            if self._transforms:
                wanted *= _STREAM_LENGTHS
            else:
                # A part that is read whole should be used whole.
                part = min(CHUNK_SAMPLES, int(CHUNK_BYTES / self._case.copy.sample_bytes) + 1)
                unit, least = STREAMS * max(part, batch), 1
        unit, count = unit * self._case.clients, len(self._case.copy.checksums)
        return min(count - count % self._case.clients, unit * max(least, round(wanted / unit)))
