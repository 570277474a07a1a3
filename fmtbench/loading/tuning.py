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
# Below this many bytes of pixels, decoding is too short to make up for taking turns at the GIL.
SMALL_IMAGE_BYTES = 100_000


@dataclass(frozen=True)
class Staffing:
    workers: int
    executor: str


def staff(job: Job, workers: int | None, executor: str) -> Staffing:
    require_choice("executor", executor, ("auto", "thread", "process"))
    traits = job.dataset.traits
    computes = job.fetch_computes or job.finish_computes
    if executor == "auto":
        sizes = [field.nbytes for field in job.dataset.fields.values() if field.picture]
        small = computes and 0 < max(sizes, default=0) < SMALL_IMAGE_BYTES
        # Two threads that only decode rarely meet at the GIL, and they start sooner and copy less.
        small = small and bool(processes.usable_cores() > 2 or job.steps or job.resize)
        bound = traits.holds_gil or job.runs_user_code or small
        executor = (
            "process" if bound and processes.can_fork() and job.dataset.forkable else "thread"
        )
    if workers is None:
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(MOST_WORKERS, max(1, processes.usable_cores() // ranks_here))
        if executor == "thread" and not computes:
            workers = COPY_WORKERS
        if not traits.local:
            workers = max(workers, REMOTE_WORKERS)
    require_whole("workers", workers, 0)
    return Staffing(int(workers), executor)
