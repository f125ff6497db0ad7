"""The frozen recordings: each variant of each workload, and each example, over gloo on a CPU."""

from dataclasses import dataclass
from pkgutil import resolve_name

from overlaptrace.profiling.workloads.workload import installed_workloads
from tests.conftest import ROOT

FROZEN = ROOT / "tests/fixtures/recordings"
STEPS = 3

_INSTALLED = installed_workloads()
WORKLOADS = {name: name for name in _INSTALLED} | {"own-workload": "examples.own_workload:WORKLOAD"}
"""Each one's folder, which holds a run for each variant, and what `run` calls it."""


def workload_named(name):
    return resolve_name(_INSTALLED.get(name, WORKLOADS[name]))


def variants_of(name):
    return list(workload_named(name).variants)


@dataclass(frozen=True)
class Example:
    """A script of examples/, for `overlaptrace record`."""

    script: str
    flags: str = ""
    """Those that decide which calls the script makes."""
    loader_flags: str = ""
    """Those that only decide how long its data takes to arrive."""
    ranks: int = 2
    is_uneven: bool = False
    """Whether its ranks are meant to have different amounts to compute."""
    options: str = f"--stop --skip 3 --steps {STEPS}"

    @property
    def command(self):
        torchrun = f"torchrun --standalone --nproc-per-node {self.ranks} examples/{self.script}"
        return f"{torchrun} {self.flags} {self.loader_flags}".split()


_AS_IN_THE_TUTORIAL = "--repeats 3 --stop"
EXAMPLES = {
    "ddp-small-buckets": Example("ddp_train.py", "--bucket-mb 1"),
    "ddp-one-bucket": Example("ddp_train.py", "--bucket-mb 1000"),
    "fsdp": Example("fsdp_train.py"),
    "fsdp-no-prefetch": Example("fsdp_train.py", "--no-prefetch"),
    "mesh": Example("mesh_train.py", ranks=4),
    "mesh-slow-loader": Example("mesh_train.py", "", "--slow-loader-ms 1000", ranks=4),
    "pipeline": Example("pipeline_train.py"),
    "pipeline-heavy-stage": Example("pipeline_train.py", "--heavy 1", is_uneven=True),
    "tutorial-before": Example("tutorial_train.py", options=_AS_IN_THE_TUTORIAL),
    "tutorial-after": Example("tutorial_train.py", "", "--workers 2", options=_AS_IN_THE_TUTORIAL),
    "capture-loop": Example("capture_loop.py", "unused", options=f"--skip 3 --steps {STEPS}"),
}


@dataclass(frozen=True)
class Fault:
    """A recording with one fault, the finding that must lead in it, and its twin without."""

    faulty: str
    healthy: str
    code: str
    ranks: tuple[int, ...] = ()
    frameworks: tuple[str, ...] = ()
    true_of_twin: str | None = None
    """A finding that is planted elsewhere, and that this twin's own code deserves."""


def _fix(workload, optimised, code, **more):
    return Fault(f"{workload}/baseline", f"{workload}/{optimised}", code, **more)


WORKLOAD_FAULTS = [
    _fix("overlapped-linear", "overlapped", "blocking_tp_collective"),
    _fix("mxfp8-linear", "overlapped", "gather_between_dgrad_and_wgrad"),
    # This fix sends less and overlaps nothing: its reduce-scatter does block after a GEMM.
    _fix(
        "moe-reduce-scatter",
        "reduce-scatter",
        "all_reduce_then_all_to_all",
        true_of_twin="blocking_tp_collective",
    ),
    _fix("layernorm-sm-margin", "margin", "kernel_fills_device"),
    _fix("mtp-1f1b", "reordered", "small_kernel_blocks_queue"),
]
FAULTS = [
    *WORKLOAD_FAULTS,
    Fault("ddp-one-bucket", "ddp-small-buckets", "late_gradient_all_reduce", (), ("ddp",)),
    Fault("fsdp-no-prefetch", "fsdp", "missing_prefetch", (), ("fsdp2",)),
    Fault("mesh-slow-loader", "mesh", "straggler", (3,), ("fsdp2", "dtensor")),
    Fault("pipeline-heavy-stage", "pipeline", "stage_imbalance", (1,), ("pipelining",)),
    # Fetching a batch from a loader's worker takes about 1 % of the step.
    Fault("tutorial-before", "tutorial-after", "straggler", (1,), ("ddp",), "slow_data_loading"),
]
# Every job reduces its last bucket after the backward pass, so that finding is true of them all.
PLANTED = {"slow_data_loading", *(fault.code for fault in FAULTS)} - {"late_gradient_all_reduce"}
