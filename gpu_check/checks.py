"""The checks in the order in which they run: those that need least come first."""

from collections.abc import Callable, Sequence
from functools import partial

from gpu_check import commands
from gpu_check.cases import RERUNS, TWO_RANKS
from gpu_check.recorder import record_in_job
from gpu_check.session import Check, Session


def _job(job: str, *arguments: str, ranks: int = 1, **variables: str) -> Callable[[Session], str]:
    def run(session: Session) -> str:
        return session.run_job(job, *arguments, ranks=ranks, variables=variables)

    return run


def _with_reading(capture: Check) -> list[Check]:
    read = partial(commands.read, capture.name)
    return [capture, Check(f"read-{capture.name}", read, (capture.name,), reads_traces_only=True)]


CHECKS = [
    Check("streams", _job("streams")),
    Check("sm-margin", _job("sm_margin")),
    Check("overhead", _job("overhead")),
    Check("rerun", _job("rerun")),
    *(
        Check(
            f"predict-{name}", partial(commands.predict, name), ("rerun",), reads_traces_only=True
        )
        for name in RERUNS
    ),
    Check("nccl", _job("collectives", ranks=2)),
    *_with_reading(Check("recorder", record_in_job)),
    *_with_reading(Check("record-torch", partial(commands.record, "torch"))),
    *(Check(f"numerics-{name}", _job("numerics", name, ranks=2), ("nccl",)) for name in TWO_RANKS),
    *_with_reading(Check("trace-mtp-1f1b", _job("workload_trace", ranks=2), ("nccl",))),
    *_with_reading(Check("record-nsight", partial(commands.record, "nsight"), limit_s=90)),
    # With one queue on the device, launches in different orders on two ranks hang.
    Check(
        "numerics-pipeline",
        _job("numerics", "pipeline", ranks=4, CUDA_DEVICE_MAX_CONNECTIONS="1"),
        ("nccl",),
        limit_s=120,
    ),
    Check("run", commands.run, ("nccl",), limit_s=120),
]


def select(checks: Sequence[Check], prefixes: Sequence[str]) -> list[Check]:
    """The checks whose names begin with one of `prefixes`, and all that they need."""
    for prefix in prefixes:
        if not any(check.name.startswith(prefix) for check in checks):
            names = ", ".join(check.name for check in checks)
            raise ValueError(f"no check begins with {prefix!r}; the checks are {names}")
    wanted: set[str] = set()
    for check in reversed(checks):
        if not prefixes or check.name.startswith(tuple(prefixes)) or check.name in wanted:
            wanted |= {check.name, *check.after}
    return [check for check in checks if check.name in wanted]
