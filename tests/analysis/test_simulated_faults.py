"""A fault is planted in a simulated GPU job. `explain` must lead with it, and price it as a rerun
of the job without the fault does. The job without the fault must not get that finding.

A heavy stage is fixed by sharing out its work."""

import json
import re
import shlex
from dataclasses import dataclass, replace

import pytest
from click.testing import CliRunner

import overlaptrace
from overlaptrace.cli.main import cli
from tests.analysis.knobs import foreign_knobs
from tests.simulator import DDP, FSDP, Job, Pipeline, Serving, TensorParallel, simulate

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Case:
    healthy: Job
    fault: dict
    code: str
    frameworks: set
    axis: str | None = None
    ranks: tuple = ()
    says: str = ""
    needs_waits: bool = False

    @property
    def faulty(self):
        return replace(self.healthy, **self.fault)


LOADER = "host loads data, in enumerate(DataLoader)"
CASES = {
    "ddp, slow loader": Case(
        DDP(), {"slow_loader": {2: 20.0}}, "straggler", {"ddp"}, "dp", (2,), LOADER
    ),
    "ddp, slow gpu": Case(
        DDP(link_gb_s=100), {"slow_gpu": {1: 1.5}}, "straggler", {"ddp"}, "dp", (1,), "All its"
    ),
    "ddp, every loader slow": Case(
        DDP(), {"slow_loader": dict.fromkeys(range(4), 20.0)}, "slow_data_loading", {"ddp"}
    ),
    "ddp, one bucket": Case(DDP(), {"bucket_mb": 1000}, "late_gradient_all_reduce", {"ddp"}, "dp"),
    "ddp, sync in mid-step": Case(
        DDP(link_gb_s=100, sync_after_layer=3, log_ms=3, sync_removed=True),
        {"sync_removed": False},
        "host_sync",
        {"ddp"},
        says="inside log_activations",
    ),
    "ddp, streams run in turn": Case(
        DDP(link_gb_s=50),
        {"queues": "serial"},
        "one_hardware_queue",
        {"ddp"},
        "dp",
        needs_waits=True,
    ),
    "fsdp, slow loader": Case(
        FSDP(), {"slow_loader": {3: 20.0}}, "straggler", {"fsdp2"}, "fsdp", (3,), LOADER
    ),
    "fsdp, no prefetch": Case(
        FSDP(link_gb_s=50), {"prefetch": False}, "missing_prefetch", {"fsdp2"}, "fsdp"
    ),
    "mesh, slow loader": Case(
        TensorParallel(),
        {"slow_loader": {3: 30.0}},
        "straggler",
        {"ddp", "dtensor"},
        "tp",
        (3,),
        LOADER,
    ),
    "mesh, slow gpu": Case(
        TensorParallel(), {"slow_gpu": {1: 2.0}}, "straggler", {"ddp", "dtensor"}, "tp", (1,)
    ),
    "pipeline, heavy stage": Case(
        Pipeline(), {"heavy_stage": {2: 1.8}}, "stage_imbalance", {"pipelining"}, "pp", (2,)
    ),
    "pipeline, a layer too many": Case(
        Pipeline(batched=True, action_ranges=False),
        {"extra_layers": {1: 2}},
        "stage_imbalance",
        set(),
        "pp",
        (1,),
    ),
    "pipeline with replicas, heavy stage": Case(
        Pipeline(stages=2),
        {"heavy_stage": {1: 1.8}},
        "stage_imbalance",
        {"pipelining"},
        "pp",
        (1, 3),
    ),
    # A kernel in a CUDA graph names no process group, and so has no axis.
    "serving, slow input": Case(
        Serving(), {"slow_loader": {1: 3.0}}, "straggler", set(), None, (1,), "prepare_inputs"
    ),
}
# With "stream", a wait is recorded without its source, as from CUDA 12.9 on.
EACH = [
    pytest.param(case, waits, id=f"{name}, waits {waits}")
    for name, case in CASES.items()
    for waits in ("recorded", "stream", "none")
    if waits != ("none" if case.needs_waits else "stream") or "prefetch" in name
]
_RUNS = {}


def simulated(job):
    if repr(job) not in _RUNS:
        _RUNS[repr(job)] = simulate(job)
    return _RUNS[repr(job)]


@pytest.mark.parametrize(("case", "waits"), EACH)
def test_the_fault_leads_with_the_gain_of_a_rerun(tmp_path, case, waits):
    run = simulated(case.faulty)
    findings = overlaptrace.explain(run.write(tmp_path / "a job's traces", waits=waits)).findings
    first = findings[0]
    assert (first.code, first.axis, tuple(first.ranks)) == (case.code, case.axis, case.ranks)
    assert case.says in first.message
    assert {rank for each in findings for rank in each.ranks} == set(case.ranks)
    assert [knob for each in findings for knob in foreign_knobs(each.remedy, case.frameworks)] == []
    fixed = case.faulty.balanced() if case.code == "stage_imbalance" else case.healthy
    rerun = run.step_ns - simulated(fixed).step_ns
    assert first.predicted_gain_ns == pytest.approx(rerun, rel=0.2)
    if waits == "recorded":
        done = CliRunner().invoke(cli, [*shlex.split(first.command)[1:], "--format", "json"])
        shown = json.loads(done.stdout)
        assert shown["gain_ns"] == first.predicted_gain_ns
        assert tuple(shown["gain_range_ns"]) == first.gain_range_ns


TWINS = {repr(case.healthy): pytest.param(case.healthy, id=name) for name, case in CASES.items()}


@pytest.mark.parametrize("waits", ["recorded", "none"])
@pytest.mark.parametrize("job", TWINS.values())
def test_the_healthy_twin_gets_no_such_finding(tmp_path, job, waits):
    run = simulated(job)
    findings = overlaptrace.explain(run.write(tmp_path, waits=waits)).findings
    faults = {each.code for each in CASES.values()} - {"late_gradient_all_reduce"}
    if not isinstance(job, Serving):  # It does wait for its host, between two tokens.
        faults.add("host_bound")
    assert not faults & {each.code for each in findings}
    # The last bucket is always reduced after the backward pass, but little can be won there.
    late = [each for each in findings if each.code == "late_gradient_all_reduce"]
    assert all(each.predicted_gain_ns < run.step_ns / 10 for each in late)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (4, 8), (4, 4)])
def test_a_balanced_pipeline_has_the_bubble_of_its_schedule(tmp_path, stages, micro_batches):
    job = Pipeline(ranks=stages, micro_batches=micro_batches, link_gb_s=400, layer_mb=1)
    explanation = overlaptrace.explain(simulate(job).write(tmp_path))
    share = (stages - 1) / (micro_batches + stages - 1)
    assert [stage.ranks for stage in explanation.stages] == [[rank] for rank in range(stages)]
    for stage in explanation.stages:
        assert stage.implied_bubble_ns / stage.step_ns == pytest.approx(share, abs=0.03)
        assert stage.bubble_ns / stage.step_ns == pytest.approx(share, abs=0.05)
    first = explanation.findings[0]
    assert (first.code, first.gain_is_bound) == ("pipeline_bubble", True)
    assert f"{stages} stages and {micro_batches} micro-batches" in first.message


def test_a_slow_loader_is_idle_time_in_data_loading(tmp_path):
    job = DDP(slow_loader=dict.fromkeys(range(4), 20.0))
    top = overlaptrace.explain(simulate(job).write(tmp_path)).idle[0]
    assert top.activity == "data_loading"
    assert top.per_step_ns == pytest.approx(20.2e6, rel=0.05)


@pytest.mark.parametrize(
    ("by", "rows"),
    [
        ("axis", {"tp", "dp"}),
        ("phase", {"forward", "backward"}),
        ("rank", {"0", "1", "2", "3"}),
        ("collective", {"all_reduce"}),
    ],
)
def test_exposed_time_by(tmp_path, by, rows):
    folder = simulate(TensorParallel()).write(tmp_path)
    text = CliRunner().invoke(cli, ["explain", str(folder), "--by", by]).stdout
    table = re.split("─+\n", text)[-1]
    assert {line.split()[0] for line in table.partition("Causes:")[0].splitlines()} == rows
