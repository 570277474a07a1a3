"""How long the parts of a run take, by a rough model. Its constants are from an AMD EPYC."""

from dataclasses import dataclass
from functools import cache
from time import thread_time

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.data.plan import Outline
from fmtbench.bench.data.source import checked_of
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.file import Trial
from fmtbench.bench.settings import NO_CACHE, TORCH, YOURS
from fmtbench.bench.trial.spec import Case, TrialSpec
from fmtbench.core.resources import usable_cores
from fmtbench.formats import FOLDER
from fmtbench.loading.workers.config import REMOTE_WORKERS

# That machine's seconds for the sum in `slowness`.
_REFERENCE_SECONDS = 0.0037
# For a sample: `train` or `eval`, and a format's library or a file's opening.
_PRESET_SECONDS, _READING_SECONDS = 0.0007, 0.00008
# How much longer than fmtbench's steps torchvision's take.
_UNFUSED = 3
_DISK_BYTES_PER_SECOND = 800e6


@cache
def slowness() -> float:
    """Of this machine's cores, against that one's."""

    def seconds() -> float:
        start = thread_time()
        sum(range(300_000))
        return thread_time() - start

    return min(seconds() for _ in range(5)) / _REFERENCE_SECONDS


@dataclass(frozen=True)
class Model:
    job: Job
    outline: Outline

    @property
    def sample_seconds(self) -> float:
        """For one core to load a sample of the source."""
        return self._decoding(self.outline.copies[0]) + self._transforming()

    def _decoding(self, copy: Copy) -> float:
        source, decode = self.outline.copies[0], self.outline.decode_seconds
        if self.job.dataset or copy.encoding == "raw":
            return 0
        # Most of it goes by the bytes.
        each = decode / source.sample_bytes if decode else 2e-8 * slowness()
        return copy.sample_bytes * each

    def _transforming(self) -> float:
        return self.job.sample_seconds or _PRESET_SECONDS * slowness() * bool(self.job.preset)

    def making(self) -> float:
        """The copies, the start of the trials' server, and the look at what each copy loses."""
        outline, cores = self.outline, usable_cores()
        variants = len({(c.variant, c.control) for c in outline.copies if not c.is_source})
        seconds = 5 * slowness() + 0.6 * variants * slowness() * self.job.transforms
        if self.job.transforms:
            seconds += (variants + 1) * (400 if self.job.dataset else 150) * self._transforming()
        if not outline.decode_seconds:  # It is converted, and is read once.
            return seconds + outline.count * self._decoding(outline.copies[0]) / cores
        passes = variants + (not self.job.transforms) + 2 * outline.generated
        each = 0.0005 * slowness() + passes * (1.5 * outline.decode_seconds + 2e-4) / cores
        return seconds + outline.count * each + sum(c.bytes_on_disk for c in outline.copies) / 400e6

    def checking(self, case: Case) -> float:
        decoding, outline = self._decoding(case.copy), self.outline
        checked = outline.count
        if self.job.transforms and outline.decode_seconds:
            checked = min(checked, checked_of(outline.decoded_bytes))
        each = (decoding + _READING_SECONDS * slowness()) / usable_cores()
        return 0.4 * slowness() + checked * each + 3 * 64 * decoding

    def trial(self, spec: TrialSpec) -> Trial:
        case, cores, profile = spec.case, usable_cores(), spec.case.storage.profile
        usual = max(cores, REMOTE_WORKERS) if profile else cores
        workers = usual if spec.setup.workers is None else spec.setup.workers
        at_hand = 1 if spec.setup.executor == "thread" else max(1, min(cores, workers))
        cpu = self._cpu_seconds(case)
        working, waiting = cpu / at_hand, case.copy.sample_bytes / _DISK_BYTES_PER_SECOND
        if profile:
            scattered = case.copy.format == FOLDER or case.shuffle == "global"
            trips = 3 * (case.copy.format == FOLDER) or scattered + 0.5 * (case.reader == "library")
            link = case.copy.sample_bytes / (profile.bandwidth or _DISK_BYTES_PER_SECOND)
            waiting = max(link, trips / (profile.iops or 20_000))
            working = max(working, (cpu + link + trips * profile.latency) / max(1, workers))
        each = working if case.warm or case.cache != NO_CACHE else max(working, waiting)
        start = 0.04 * slowness() * workers / at_hand * (2 if self.job.transforms else 0.5)
        seconds = start + spec.samples * each
        counts = (1, spec.samples, spec.samples * case.reuse)
        used = start * at_hand + spec.samples * cpu
        return Trial(seconds, *counts, 0, used, 0, None, None, None, workers, "", "")

    def _cpu_seconds(self, case: Case) -> float:
        unfused = case.uses_dataloader or case.reader in (YOURS, TORCH)
        if self.job.dataset:
            # It was timed on the source, unfused.
            shrunk = case.copy.sample_bytes / self.outline.copies[0].sample_bytes
            saved = self.outline.decode_seconds * max(0, 1 - shrunk)
            return max(self._transforming() - saved, 1e-4) * (1.2 if unfused else 0.8)
        slow = case.reader != "direct" or case.copy.format == FOLDER
        reading = _READING_SECONDS * slowness() * (1 if slow else 0.1)
        # What cannot be fused takes as long either way.
        more = (
            (_UNFUSED - 1) * min(self._transforming(), 3 * _PRESET_SECONDS * slowness()) * unfused
        )
        return reading + self._decoding(case.copy) + case.reuse * (self._transforming() + more)

    def around(self, spec: TrialSpec, trial: Trial) -> float:
        """All that a trial takes beside its first timed epoch."""
        case = spec.case
        seconds = 0.15 + 0.2 * self.job.transforms + 0.25 * bool(case.storage.profile)
        seconds += self.outline.count * 2e-5 * (case.copy.format == FOLDER)
        again = trial.seconds * (case.warm or case.cache != NO_CACHE)
        again += max(0, spec.seconds - trial.seconds) * case.warm
        return seconds * slowness() + again + self.job.opening_seconds
