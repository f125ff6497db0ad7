"""Checks what `run` was asked for, before any rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from overlaptrace.profiling.in_job.profilers.base import ProfilerName
from overlaptrace.profiling.workloads.values import apply_assignments, read_rate
from overlaptrace.profiling.workloads.workload import Workload
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of

DEFAULT_RANKS = 2


class Experiment(msgspec.Struct, frozen=True, kw_only=True):
    """What every launch of a run has in common."""

    workload: str
    settings: dict[str, Any]
    device: str
    link_rate: float | None
    world_size: int
    warmup: int
    steps: int
    profiler: ProfilerName
    nsys: str | None


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    experiment: Experiment
    variants: Sequence[str]
    """The base first."""
    baseline: str
    notes: list[str]
    repeats: int
    timeout_s: float

    def launches(self) -> list[tuple[str, int]]:
        """Variants take turns, so that a drifting machine touches them all alike."""
        return [(variant, launch) for launch in range(self.repeats) for variant in self.variants]


def choose_device(asked: str, local_ranks: int) -> str:
    if asked == "cpu":
        return asked
    import torch
    import torch.distributed as dist

    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if asked == "cuda" and gpus < local_ranks:
        raise InputError(
            f"--device cuda needs one GPU for each of {count_of(local_ranks, 'rank')} on this "
            f"node, but PyTorch can use {gpus}. Lower --ranks, or use --device cpu."
        )
    return "cuda" if gpus >= local_ranks else "cpu"


def choose_link(workload: Workload, asked: str | None, device: str) -> float | None:
    if asked is None:
        return workload.link_rate if device == "cpu" else None
    rate = read_rate(asked)
    if rate is not None and device != "cpu":
        raise InputError("--link: a GPU run never uses the emulated link. Leave the option out.")
    if rate is not None and workload.link_rate is None:
        raise InputError(f"--link: {workload.name} has no emulated link. Leave the option out.")
    return rate


def choose_settings(workload: Workload, assignments: Sequence[str], device: str) -> dict[str, Any]:
    settings = apply_assignments(workload.defaults(device), assignments)
    try:
        # As the ranks will receive them.
        return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{workload.name}: its settings must be JSON values: {error}.") from None


def choose_variants(workload: Workload, asked: Sequence[str], experiment: Experiment) -> list[str]:
    variants = list(dict.fromkeys(asked or workload.variants))
    for variant in variants:
        workload.check(variant, experiment.settings, experiment.world_size, experiment.device)
    return sorted(variants, key=lambda variant: variant != workload.baseline)
