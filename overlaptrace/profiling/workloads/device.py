"""Chooses what the ranks of `run` run on: the CPU or the GPUs, and real peers or emulated ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from overlaptrace.profiling.emulation import plan_emulation
from overlaptrace.profiling.in_job.emulation.plan import EmulationPlan
from overlaptrace.profiling.workloads.cluster import Emulated, OneNode
from overlaptrace.profiling.workloads.gpus import Gpus, usable_gpus
from overlaptrace.profiling.workloads.workload import Workload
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
    gpus = usable_gpus()
    count, obstacle = len(gpus.uuids), gpus.obstacle
    if isinstance(cluster, Emulated):
        return _for_one_process(asked, obstacle)
    gpu = None
    if cluster.rank_variables is not None:
        # A launcher that shows each task one GPU leaves its number on the node as it was.
        gpu = 0 if count == 1 else int(cluster.rank_variables["LOCAL_RANK"])
        obstacle = _obstacle_on_any_rank(cluster, gpus, gpu)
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


def _for_one_process(asked: str, obstacle: str | None) -> Device:
    if obstacle is None:
        return Device("cuda", "one GPU is enough under --emulate" if asked == "auto" else None, 0)
    if asked == "cuda":
        raise InputError(f"--device cuda needs a GPU, but {obstacle}. Use --device cpu.")
    return Device("cpu", obstacle)


def _obstacle_on_any_rank(cluster: OneNode, gpus: Gpus, gpu: int) -> str | None:
    own = gpus.obstacle
    if own is None and gpu >= len(gpus.uuids):
        own = f"PyTorch can use only {count_of(len(gpus.uuids), 'GPU')} on its node"
    # Each task's only GPU is called 0, whether or not it is the same one.
    uuid = None if own else gpus.uuids[gpu]
    users: dict[str, int] = {}
    for rank, (obstacle, used) in enumerate(cluster.gather("gpu", [own, uuid])):
        if obstacle is not None:
            return f"on rank {rank} {obstacle}"
        if users.setdefault(used, rank) != rank:
            return f"ranks {users[used]} and {rank} would share one"
    return None


def choose_emulation(
    workload: Workload, world_size: int | None, rank: int | None, links: Sequence[str], device: str
) -> EmulationPlan | None:
    if world_size is None:
        return plan_emulation(None, rank, [])
    # A workload's own rate suits a CPU's speed, and on a GPU would leave nothing but waiting.
    if not links and workload.link_rate and (device == "cpu" or usable_gpus().obstacle):
        links = [f"{workload.link_rate / 1e6:g}MB/s"]
    return plan_emulation(world_size, rank, links)
