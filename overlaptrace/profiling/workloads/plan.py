"""Checks what `run` was asked for, before any rank starts."""

import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec

from overlaptrace.profiling.workloads.values import apply_assignments, read_rate
from overlaptrace.profiling.workloads.workload import Workload
from overlaptrace.support.errors import InputError

SETUP_FILE = "workload.json"
_OLDEST_TORCH = (2, 11)


class StoreAddress(msgspec.Struct, frozen=True):
    """Where ranks on several nodes meet."""

    host: str
    port: int
    prefix: str


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """What a rank needs to build its part of a workload."""

    workload: str
    settings: dict[str, Any]
    device: str
    link_rate: float | None
    world_size: int
    gpu: int | None = None
    """The rank's GPU, where that is not its number on the node."""
    variant: str = ""
    store: StoreAddress | None = None
    """None for ranks of one node, which meet through a file."""


def check_torch() -> None:
    """Any torch may be installed, for the sake of `record`, but workloads need a recent one."""
    try:
        installed = version("torch")
    except PackageNotFoundError:
        raise InputError(
            "`run` needs PyTorch.",
            "Install it with `pip install torch`.",
            code="missing_dependency",
        ) from None
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < _OLDEST_TORCH:
        raise InputError(
            f"`run` needs torch {'.'.join(map(str, _OLDEST_TORCH))} or later, and {installed} is "
            "installed.",
            "Use another environment for it; `record` works with this one.",
            code="missing_dependency",
        )


def choose_link(workload: Workload, asked: Sequence[str], device: str) -> float | None:
    """The rate at which the workload is to hold the transfers of its real ranks."""
    if not asked:
        return workload.link_rate if device == "cpu" else None
    rate = read_rate(asked[-1])
    remedy = "Leave the option out, or add --emulate N."
    if rate is not None and device != "cpu":
        raise InputError(f"--link: real ranks on GPUs never use the emulated link. {remedy}")
    if rate is not None and workload.link_rate is None:
        raise InputError(f"--link: {workload.name} has no emulated link. {remedy}")
    return rate


def choose_settings(workload: Workload, assignments: Sequence[str], device: str) -> dict[str, Any]:
    settings = apply_assignments(workload.defaults(device), assignments)
    try:
        # As the ranks will receive them.
        return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{workload.name}: its settings must be JSON values: {error}.", code="bad_workload"
        ) from None


def choose_variants(workload: Workload, asked: Sequence[str], setup: Setup) -> list[str]:
    variants = list(dict.fromkeys(asked or workload.variants))
    for variant in variants:
        workload.check(variant, setup.settings, setup.world_size, setup.device)
    return sorted(variants, key=lambda variant: variant != workload.baseline)
