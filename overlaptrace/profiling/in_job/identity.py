"""Which rank of a user's job this process is, and what it uses."""

import os
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from .slurm import is_srun_task

# A variable that shows the launcher to be in charge, then its rank and its world size.
# Slurm also sets the last two in a batch script, which is no task of an srun.
_LAUNCHERS = (
    ("RANK", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_NTASKS"),
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    backend: str | None
    cuda: bool


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def launcher_rank() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process."""
    for sign, *names in _LAUNCHERS:
        if sign == "SLURM_STEP_ID" and not is_srun_task():
            continue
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


def _busiest_gpu() -> int:
    return max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)


def select_the_jobs_device() -> None:
    """Sets this thread's GPU. A new thread starts on GPU 0, and would make a context there."""
    if torch.cuda.is_initialized():
        torch.cuda.set_device(_busiest_gpu())


def in_graph_capture() -> bool:
    """Whether this thread is recording a CUDA graph, in which nothing may synchronise."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def peak_memory_bytes() -> int:
    """The most that tensors have held on the GPU, or without one the most resident memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated(_busiest_gpu())
    if sys.platform == "linux":  # There getrusage also counts the process that started this one.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
