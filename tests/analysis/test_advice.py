"""Each kind of fault is planted in a simulated GPU job, and then fixed as a user would fix it.

`explain` must lead with the fault, and price it as the rerun does. The fixed twin must not get that
finding."""

import json
import re
import shlex
from dataclasses import dataclass, replace

import pytest
from click.testing import CliRunner

import overlaptrace
from overlaptrace.cli.main import cli
from tests.simulator import (
    DDP,
    FSDP,
    BatchNorm,
    Compiled,
    GradientHooks,
    Graphed,
    Job,
    RingAttention,
    ZeRO,
    simulate,
)

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Case:
    job: Job
    fix: object
    """The options that fix the job, or a function from the job and the finding to its twin."""
    code: str
    waits: str
    says: str = ""
    """A pattern for the message and the remedy."""
    never: tuple = ()
    ranks: tuple = ()
    bound: bool = False
    knows_unprofiled_step: bool = False

    def twin(self, finding):
        if callable(self.fix):
            return self.fix(self.job, finding)
        return replace(self.job, **self.fix)


def without(*options):
    """The fix that gives these options their defaults."""
    return lambda job, _: type(job)(**{k: v for k, v in vars(job).items() if k not in options})


def balanced(job, _):
    return job.balanced()


def with_advised_buckets(job, finding):
    value = re.search(r"bucket_cap_mb=([\d.]*\d)", finding.remedy)
    assert value, finding.remedy
    return replace(job, bucket_mb=float(value[1]))


def graphed(job, _):
    return Graphed(**vars(job))


SMALL = {"ranks": 2, "layers": 4, "steps": 3}
FAST = SMALL | {"link_gb_s": 200}
FOUR = FAST | {"ranks": 4, "layers": 3, "steps": 4}
FAR = FAST | {"link_latency_us": 200}
EAGER = DDP(**FAST, compute_scale=0.05, layer_mb=1, profiler_us=2)
CASES = {
    "ddp reduces every micro-batch": Case(
        DDP(**SMALL | {"layers": 3}, accumulate=3, link_gb_s=12),
        {"no_sync": True},
        "redundant_reductions",
        "none",
        "no_sync",
    ),
    "fsdp reduces every micro-batch": Case(
        FSDP(**SMALL | {"layers": 3}, accumulate=3, gradient_factor=2, link_gb_s=20),
        {"no_sync": True},
        "redundant_reductions",
        "recorded",
        "set_requires_gradient_sync",
    ),
    "blocking statistics": Case(
        DDP(**FAR | {"layers": 6}, statistics="blocking"),
        {"statistics": "deferred"},
        "small_blocking_calls",
        "stream",
        "statistics",
        never=("missing_prefetch",),
    ),
    "sync batch norm": Case(
        BatchNorm(**FAR),
        {"synced": False},
        "small_blocking_calls",
        "none",
        "batch.?norm",
        never=("missing_prefetch",),
    ),
    "sync batch norm whose host waits for a mask": Case(
        BatchNorm(**FAR, masks=True),
        {"synced": False, "masks": False},
        "small_blocking_calls",
        "none",
        "batch.?norm",
        never=("missing_prefetch",),
    ),
    "long sequence, attention": Case(
        DDP(**FOUR, long_sequence=3), balanced, "uneven_arrivals", "none", "attention|flash"
    ),
    "long sequence, all kernels": Case(
        FSDP(**FOUR, uneven_work={0: 1.6}, reshuffle_work=True),
        balanced,
        "uneven_arrivals",
        "recorded",
    ),
    "two slow gpus": Case(
        DDP(**FOUR, slow_gpu={1: 1.4, 2: 1.4}), {"slow_gpu": {}}, "straggler", "none", ranks=(1, 2)
    ),
    "two slow loaders": Case(
        FSDP(**FOUR, slow_loader={0: 6.0, 3: 6.0}),
        {"slow_loader": {}},
        "straggler",
        "stream",
        "DataLoader",
        ranks=(0, 3),
    ),
    "three slow hosts": Case(
        DDP(**FOUR, compute_scale=0.2, layer_mb=8, slow_host=dict.fromkeys(range(3), 2.5)),
        {"slow_host": {}},
        "straggler",
        "recorded",
        ranks=(0, 1, 2),
    ),
    "causal ring": Case(
        RingAttention(**FOUR | {"layers": 2, "steps": 3}),
        {"zigzag": True},
        "straggler",
        "none",
        "attention|flash",
        ranks=None,
    ),
    "collection, by the profiler": Case(
        DDP(**FOUR, gc_ms=12), {"gc_ms": 0}, "garbage_collection", "none", never=("host_bound",)
    ),
    "collection, in a user's range": Case(
        FSDP(**FOUR, gc_ms=15, gc_range="python:gc", stall_layer=2),
        without("gc_ms", "gc_range", "stall_layer"),
        "garbage_collection",
        "stream",
        never=("host_bound",),
    ),
    "allocator retries": Case(
        DDP(**FAST, allocator="retry", stall_layer=2),
        without("allocator", "stall_layer"),
        "allocator_stalls",
        "none",
        "cudaFree|cudaMalloc",
    ),
    "empty_cache": Case(
        FSDP(**FAST, allocator="empty_cache"),
        {"allocator": None},
        "allocator_stalls",
        "recorded",
        "empty_cache",
    ),
    "gloo": Case(DDP(**FAST, gloo_ms=6), {"gloo_async": True}, "host_collective", "stream", "gloo"),
    "host work in no range": Case(DDP(**FAST, chore_ms=7), {"chore_ms": 0}, "host_stall", "none"),
    "host work in an odd range": Case(
        FSDP(**FAST, chore_ms=7, chore_range="tend_curriculum"),
        without("chore_ms", "chore_range"),
        "host_stall",
        "recorded",
        "tend_curriculum",
    ),
    "gather behind its shard's copy": Case(
        FSDP(
            **SMALL | {"layers": 6}, link_gb_s=16, offload="HtoD", offload_mb=30, reduce_group=True
        ),
        without("offload", "offload_mb"),
        "queued_behind_copy",
        "recorded",
        never=("missing_prefetch",),
    ),
    "gather behind an unrelated copy": Case(
        FSDP(**SMALL, link_gb_s=25, offload="DtoH", offload_mb=36),
        {"offload_stream": True},
        "queued_behind_copy",
        "none",
        never=("missing_prefetch",),
    ),
    "one communicator": Case(
        FSDP(**SMALL | {"layers": 8}, link_gb_s=16, gradient_factor=2),
        {"reduce_group": True},
        "shared_communicator",
        "stream",
        never=("missing_prefetch",),
    ),
    "one compiled backward": Case(
        Compiled(**SMALL),
        {"by_block": True},
        "compiled_backward",
        "none",
        never=("late_gradient_all_reduce",),
    ),
    "gather after the optimiser": Case(
        ZeRO(**SMALL | {"layers": 6}),
        {"overlap_gather": True},
        "gather_after_optimizer",
        "recorded",
    ),
    "one huge bucket": Case(
        DDP(**SMALL, bucket_mb=1000), with_advised_buckets, "late_gradient_all_reduce", "stream"
    ),
    "tiny buckets": Case(
        DDP(**FAR | {"layers": 14, "steps": 2}, compute_scale=0.15, layer_mb=1, bucket_mb=0.01),
        with_advised_buckets,
        "unbucketed_gradients",
        "none",
    ),
    "blocking gradient hooks": Case(
        GradientHooks(**SMALL), {"async_op": True}, "exposed_collective", "recorded", bound=True
    ),
    # These buckets end at another place in each layer, so each GEMM also runs alone.
    "costly overlap": Case(
        DDP(**SMALL | {"layers": 6}, link_gb_s=150, bucket_mb=60, overlap_slowdown=4),
        {"blocking_buckets": True},
        "costly_overlap",
        "none",
    ),
    "eager host": Case(EAGER, graphed, "host_bound", "recorded", "CUDA graph"),
    "eager host, unprofiled step given": Case(
        EAGER, graphed, "host_bound", "none", "CUDA graph", knows_unprofiled_step=True
    ),
}
_RUNS, _FINDINGS = {}, {}


def simulated(job):
    if repr(job) not in _RUNS:
        _RUNS[repr(job)] = simulate(job)
    return _RUNS[repr(job)]


def step_ns(job):
    """The step that the user gains on, which has no profiler in it."""
    return simulated(replace(job, profiler_us=0)).step_ns


def findings_of(case, job, folder):
    unprofiled = round(step_ns(job)) if case.knows_unprofiled_step else None
    key = repr(job), case.waits, unprofiled
    if key not in _FINDINGS:  # Several faults have the same twin.
        traces = simulated(job).write(folder, waits=case.waits)
        _FINDINGS[key] = overlaptrace.explain(traces, unprofiled_step=unprofiled).findings
    return _FINDINGS[key]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def findings(case, tmp_path_factory):
    return findings_of(case, case.job, tmp_path_factory.mktemp("faulty"))


def test_the_fault_leads(case, findings):
    first = findings[0]
    assert first.code == case.code
    assert re.search(case.says, f"{first.message} {first.remedy}", re.IGNORECASE)
    assert not set(case.never) & {each.code for each in findings}
    if case.ranks is None:  # The last rank of a causal ring has most work, and the first least.
        assert case.job.ranks - 1 in first.ranks
        assert 0 not in first.ranks
    else:
        assert tuple(first.ranks) == case.ranks
    if case.bound:
        assert first.gain_is_bound
    if case.code == "host_bound":
        assert first.change == ["--cuda-graphs"]


def test_the_gain_is_that_of_a_rerun(case, findings):
    first = findings[0]
    rerun = step_ns(case.job) - step_ns(case.twin(first))
    assert rerun > step_ns(case.job) / 25
    if first.gain_is_bound:
        assert rerun <= first.predicted_gain_ns <= 1.5 * rerun
    else:
        assert first.predicted_gain_ns == pytest.approx(rerun, rel=0.2)


def test_the_command_gives_the_same_gain(case, findings):
    if case.code == "host_stall" and not case.says:  # No flag can name time in no range.
        assert (findings[0].command, findings[0].gain_is_bound) == (None, True)
        return
    done = CliRunner().invoke(cli, [*shlex.split(findings[0].command)[1:], "--format", "json"])
    assert json.loads(done.stdout)["gain_ns"] == findings[0].predicted_gain_ns


def test_no_more_than_the_step_is_at_stake(case, findings):
    assert 0 < sum(each.at_stake_per_step_ns for each in findings) <= simulated(case.job).step_ns


def test_the_fixed_twin_does_not_get_the_finding(case, findings, tmp_path):
    left = findings_of(case, case.twin(findings[0]), tmp_path)
    assert case.code not in [each.code for each in left]
    if case.code == "host_bound":
        assert not [each for each in left if "--cuda-graphs" in each.change]
