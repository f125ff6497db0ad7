"""Chooses between the CPU and the GPUs for `run`, the same on every rank, and says why."""

import warnings
from dataclasses import dataclass

from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of


@dataclass(frozen=True)
class Device:
    kind: str
    reason: str | None = None
    """Why `auto` chose it."""
    gpu: int | None = None
    """The GPU of this process's one rank, under torchrun or srun."""


def choose_device(asked: str, cluster: OneNode) -> Device:
    if asked == "cpu":
        return Device("cpu")
    count, obstacle = usable_gpus()
    gpu = None
    if cluster.rank_variables is not None:
        # A launcher that shows each task one GPU leaves its number on the node as it was.
        gpu = 0 if count == 1 else int(cluster.rank_variables["LOCAL_RANK"])
        obstacle = _obstacle_on_any_rank(cluster, count, gpu, obstacle)
    elif obstacle is None and count < cluster.world_size:
        obstacle = f"PyTorch can use {count_of(count, 'GPU')}"
    ranks = count_of(cluster.world_size, "rank")
    if obstacle is None:
        reason = f"there is a GPU for each of {ranks}"
        return Device("cuda", reason if asked == "auto" else None, gpu)
    if asked == "cuda":
        remedy = "Start fewer ranks, or use" if count else "Use"
        raise InputError(
            f"--device cuda needs one GPU for each of {ranks}, but {obstacle}. "
            f"{remedy} --device cpu."
        )
    return Device("cpu", f"each of {ranks} would need a GPU, but {obstacle}")


def usable_gpus() -> tuple[int, str | None]:
    """How many there are, and if none, why. `device_count` alone never starts CUDA."""
    import torch
    import torch.distributed as dist

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        count, starts = torch.cuda.device_count(), torch.cuda.is_available()
    if count and not starts:
        cause = str(said[-1].message).partition(". ")[0] if said else "is the driver too old?"
        return 0, f"CUDA does not start on the {count_of(count, 'GPU')} here ({cause})"
    if not count:
        return 0, "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch has no CUDA"
    return (count, None) if dist.is_nccl_available() else (0, "this PyTorch has no NCCL")


def _obstacle_on_any_rank(cluster: OneNode, count: int, gpu: int, own: str | None) -> str | None:
    import torch

    if own is None and gpu >= count:
        own = f"PyTorch can use only {count_of(count, 'GPU')} on its node"
    # Each task's only GPU is called 0, whether or not it is the same one.
    uuid = None if own else str(torch.cuda.get_device_properties(gpu).uuid)
    users: dict[str, int] = {}
    for rank, (obstacle, used) in enumerate(cluster.gather("gpu", [own, uuid])):
        if obstacle is not None:
            return f"on rank {rank} {obstacle}"
        if users.setdefault(used, rank) != rank:
            return f"ranks {users[used]} and {rank} would share one"
    return None
