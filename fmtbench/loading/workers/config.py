"""What `workers=None` and `executor="auto"` choose."""

import os
import re
from dataclasses import dataclass

import torch

from fmtbench.core import processes, resources
from fmtbench.core.errors import require_choice, require_whole
from fmtbench.loading.job import Job
from fmtbench.loading.order.ranks import in_process_group

# Past this, workers mostly cost memory and start-up time.
MOST_WORKERS = 32
# Enough requests under way to keep a slow link busy while other workers decode.
REMOTE_WORKERS = 6
# Threads that only read: one asks while one waits. More just contend for the GIL.
COPY_WORKERS = 2
# A worker has about this many batches in hand or ready. Workers may fill this share of memory.
_BATCHES_EACH, _MEMORY_SHARE = 4, 0.5
# The Python around a small batch takes a good part of its time, so a few share one call. Those
# that are only copied must be few enough to stay in the processor's cache.
_MOST_TOGETHER, _COPIED_TOGETHER, _MADE_TOGETHER = 6, 10 << 20, 25 << 20
# What a process costs before its first batch. One that is not a fork imports torch for itself.
_FORK_BYTES, _SPAWN_BYTES = 30 << 20, 250 << 20
# The number of ranks on this machine, as torchrun, Open MPI and MPICH give it.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class WorkerConfig:
    workers: int
    executor: str
    # For processes, where it is not the program's.
    start_method: str | None = None
    # How many batches each worker has in hand or ready, and the seconds to wait for one.
    prefetch: int = 2
    timeout: float | None = None
    # Whether batches go to the workers in turn, as torch's do, or to whichever has least to do.
    in_turn: bool = False


def configure(job: Job, batch_size: int, workers: int | None, executor: str) -> WorkerConfig:
    require_choice("executor", executor, ("auto", "thread", "process"))
    require_whole("workers", 0 if workers is None else workers, 0)
    dataset, ranks = job.dataset, local_ranks()
    cores = min(MOST_WORKERS, _cores_of_a_rank(ranks))
    if executor == "auto":
        bound = dataset.traits.holds_gil or job.works_on_samples
        # Without a fork, only fmtbench's own code is sure to pickle and to need no main guard.
        safe = processes.can_fork() or (processes.can_start() and not job.runs_user_code)
        executor = "process" if bound and safe and dataset.forkable else "thread"
    if workers is None:
        computes = job.fetch_computes or job.finish_computes
        workers = COPY_WORKERS if executor == "thread" and not computes else cores
        workers = max(workers, 1 if dataset.traits.local else REMOTE_WORKERS)
        each = _BATCHES_EACH * batch_size * job.maker.sample_bytes()
        each *= batches_in_a_call(job, batch_size)
        if executor == "process":
            each += _FORK_BYTES if processes.can_fork() else _SPAWN_BYTES
        room = _MEMORY_SHARE * resources.spare_memory() / ranks
        workers = max(1, min(workers, int(room / max(1, each))))
    return WorkerConfig(int(workers), executor)


def batches_in_a_call(job: Job, batch_size: int) -> int:
    if not job.is_divisible:
        return 1
    size = batch_size * max(job.dataset.traits.stored_bytes, job.maker.sample_bytes())
    room = _MADE_TOGETHER if job.finish_computes else _COPIED_TOGETHER
    return max(1, min(_MOST_TOGETHER, int(room / max(1, size))))


def local_ranks() -> int:
    """How many ranks share this machine."""
    environment = os.environ
    for name in _LOCAL_SIZES:
        if environment.get(name, "").isdigit():
            return max(1, int(environment[name]))
    launched = environment.get("WORLD_SIZE", "")
    world = torch.distributed.get_world_size() if in_process_group() else int(launched or 1)
    if (tasks := _slurm_tasks()) > 1:
        return tasks
    # Lightning's launcher and torch's spawn do not say. They start a rank for each GPU.
    return max(1, min(world, torch.cuda.device_count() or world)) if world > 1 else 1


def _slurm_tasks() -> int:
    """On this node, from a count such as 4(x2)."""
    count = re.match(r"\d+", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return int(count[0]) if count else 1


def _cores_of_a_rank(ranks: int) -> int:
    cores = resources.usable_cores()
    if _slurm_tasks() == ranks > 1:
        # srun may have bound each rank to its share of the job's cores already.
        return max(1, min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)) // ranks))
    return max(1, cores // ranks)
