"""What `workers=None` and `executor="auto"` choose."""

import os
from dataclasses import dataclass

from fmtbench.core import processes
from fmtbench.core.errors import require_choice, require_whole
from fmtbench.loading.job import Job

# Past this, workers mostly cost memory and start-up time.
MOST_WORKERS = 32
# Enough requests under way to keep a slow link busy while other workers decode.
REMOTE_WORKERS = 6
# Threads that only read: one asks while one waits. More just contend for the GIL.
COPY_WORKERS = 2
# Threads start sooner and copy less than processes, until they want the GIL this much of the time.
CROWDED = 0.6
SMALL_IMAGE_BYTES = 100_000


@dataclass(frozen=True)
class Staffing:
    workers: int
    executor: str


def _gil_share(job: Job) -> float:
    """Of a sample's time. docs/performance.md has the measurements."""
    sizes = [field.nbytes for field in job.dataset.fields.values() if field.picture]
    if 0 < max(sizes, default=0) < SMALL_IMAGE_BYTES:
        return 0.41 if job.steps or job.resize else 0.21
    return 0.28 if job.steps else 0.12


def staff(job: Job, workers: int | None, executor: str) -> Staffing:
    require_choice("executor", executor, ("auto", "thread", "process"))
    require_whole("workers", 0 if workers is None else workers, 0)
    dataset, computes = job.dataset, job.fetch_computes or job.finish_computes
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = min(MOST_WORKERS, max(1, processes.usable_cores() // ranks_here))
    least = 1 if dataset.traits.local else REMOTE_WORKERS
    if executor == "auto":
        # Threads that outnumber the cores get suspended with the GIL, which crowds it further.
        busy = min(max(cores, least) if workers is None else workers, cores + 1)
        crowded = computes and busy * _gil_share(job) > CROWDED
        bound = dataset.traits.holds_gil or job.runs_user_code or crowded
        executor = "process" if bound and processes.can_fork() and dataset.forkable else "thread"
    if workers is None:
        workers = max(least, COPY_WORKERS if executor == "thread" and not computes else cores)
    return Staffing(int(workers), executor)
