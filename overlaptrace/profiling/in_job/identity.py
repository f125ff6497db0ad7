"""Which rank of a user's job this process is."""

import os

import torch
import torch.distributed as dist

from overlaptrace.profiling.in_job.profilers.base import RankInfo

# A variable that shows the launcher to be in charge, then its rank and its world size.
# Slurm also sets the last two in a batch script, which is no task of an srun.
_LAUNCHERS = (
    ("RANK", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_NTASKS"),
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE"),
)


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def launcher_rank() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process."""
    for sign, *names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if sign in os.environ and rank.isdecimal():
            return int(rank), max(int(size) if size.isdecimal() else 0, int(rank) + 1)
    return None


def identify() -> RankInfo:
    cuda = torch.cuda.is_initialized()
    if in_process_group():
        backend = "".join(str(dist.get_backend()).split())
        return RankInfo(dist.get_rank(), dist.get_world_size(), backend, cuda or backend == "nccl")
    return RankInfo(*(launcher_rank() or (0, 1)), None, cuda)


def adopt_the_jobs_device() -> None:
    """A new thread starts on GPU 0, and would make a context there when it synchronises."""
    if torch.cuda.is_initialized():
        torch.cuda.set_device(max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved))
