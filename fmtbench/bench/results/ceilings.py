"""What each stage of a case could do alone, and so what holds the case back."""

from dataclasses import dataclass

from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import Row
from fmtbench.bench.settings import NO_CACHE
from fmtbench.formats import FOLDER

# A stage that is this busy is taken to be the limit.
BUSY = 0.7


@dataclass(frozen=True)
class Ceilings:
    """In fresh samples a second. None where a stage does not apply, or was not measured."""

    link: float | None
    requests: float | None
    decoding: float | None
    transform: float | None
    copy: float | None
    bottleneck: str

    @property
    def storage(self) -> float | None:
        return min(filter(None, (self.link, self.requests)), default=None)

    @property
    def stages(self) -> tuple[float | None, ...]:
        return self.storage, self.decoding, self.transform, self.copy


def ceilings_of(row: Row, results: Results) -> Ceilings:
    case, storage, link, requests = row.case, row.storage, None, None
    reads_storage = case.page_cache == "cold" and case.cache == NO_CACHE
    if reads_storage:
        # By what this reader really asks for, padding and readahead included.
        each = row.typical(lambda trial: trial.storage_bytes / trial.fresh) or row.copy.sample_bytes
        link = storage.bandwidth and storage.bandwidth / each
        asked = row.figures["requests_per_sample"]
        if asked is None and (case.shuffle == "global" or case.format == FOLDER):
            asked = 1
        requests = storage.iops / asked if storage.iops and asked else None
    decoding = None if case.cache == "preload" else case.decode_rate
    machines = results.machine.get("machines", 1)
    decoding = decoding and decoding * machines
    # Clients that share a GPU share its bus. Preloaded samples do not cross it.
    buses = min(case.clients, machines * case.trials[0].devices)
    copy = None if case.cache == "preload" else results.copy_rate
    copy = copy and copy * buses / case.reuse
    # A baseline runs other code for the same steps.
    seconds = 0 if row.is_baseline else case.reuse * sum(step.seconds for step in row.steps)
    transform = machines * results.machine["cores"] / seconds if seconds else None
    stages = {"bandwidth": link, "requests": requests, "decoding": decoding, "device copy": copy}
    stages["transform"] = transform
    known = {name: rate for name, rate in stages.items() if rate}
    lowest = min(known, key=known.__getitem__, default="")
    # A loader that waits for a core is held back by the CPU as much as one that has it.
    busy_cores = row.typical(lambda t: (t.cpu_seconds + t.queued_seconds) / t.seconds) or 0
    if lowest and row.fresh.median >= BUSY * known[lowest]:
        bottleneck = lowest
    elif busy_cores >= BUSY * min(
        machines * results.machine["cores"], case.clients * _cores_at_hand(row)
    ):
        decodes = decoding and row.fresh.median >= decoding / 2
        bottleneck = "decoding" if decodes else "CPU"
        if transform:
            bottleneck = "decoding" if decoding and decoding < transform else "transform"
    else:
        bottleneck = "latency" if reads_storage else "waiting"
    return Ceilings(link, requests, decoding, transform, copy, bottleneck)


def _cores_at_hand(row: Row) -> int:
    """Threads share the GIL, so one busy core may be all that they can have."""
    trial = row.case.trials[0]
    return 1 if trial.executor == "thread" else max(1, trial.workers)
