"""The findings that each public trace gets, and the evidence for them in its timeline."""

import pytest

import overlaptrace
from tests.analysis import timeline_evidence
from tests.analysis.knobs import foreign_knobs

pytestmark = pytest.mark.slow

# The first must lead, the others are allowed, and no more.
ALLOWED = {
    "kineto/cuda_sync_events.json.gz": ["host_bound"],
    "kineto/ddp_collective_args.json.gz": ["host_bound"],
    "kineto/deepseek_dualpipe.json.gz": ["kernel_gaps"],
    "kineto/dlrm_8_ranks": ["host_bound", "slow_data_loading", "host_sync", "straggler"],
    "kineto/nanogpt_8_ranks": ["host_bound", "straggler"],
    "kineto/nanogpt_before.json.gz": [],
    "kineto/nanogpt_hooks.json.gz": [],
    "kineto/recsys_2022.json.gz": ["host_bound"],
    "kineto/resnet_2021_format.json.gz": ["host_bound"],
    "kineto/rocm_resnet_ddp.json.gz": ["late_gradient_all_reduce"],
    "kineto/two_of_128_ranks": ["host_bound"],
    "kineto/vllm_graph_no_comm.json.gz": [],
    "nsight/ddp_2_ranks.sqlite": ["host_bound", "straggler", "host_sync"],
    "nsight/ddp_2_ranks_cuda_gpu_trace.csv": ["straggler"],
    "nsight/ddp_h100_before.sqlite": [],
    "nsight/ddp_h100_small_buckets.sqlite": [],
    "nsight/no_memcpy_table.sqlite": [],
    "nsight/opaque_cuda_graphs.sqlite": [],
    "nsight/schema_2022.sqlite": [],
    "nsight/sendrecv_on_compute_stream.sqlite": ["straggler"],
}


@pytest.mark.parametrize(("name", "allowed"), ALLOWED.items(), ids=ALLOWED)
def test_findings(real_traces, name, allowed):
    trace = overlaptrace.load(real_traces / name)
    explanation = overlaptrace.explain(trace)
    codes = [finding.code for finding in explanation.findings]
    assert codes[:1] == allowed[:1]
    assert set(codes) <= set(allowed)
    for finding in explanation.findings:
        assert getattr(timeline_evidence, finding.code)(trace, finding), finding.code
        assert foreign_knobs(finding.remedy, explanation.frameworks) == []
        assert finding.predicted_gain_ns < explanation.summary.budget.step_ns


@pytest.mark.parametrize(
    ("name", "rank"),
    [("kineto/dlrm_8_ranks", 7), ("kineto/nanogpt_8_ranks", 1), ("nsight/ddp_2_ranks.sqlite", 1)],
)
def test_the_straggler_is_named(real_traces, name, rank):
    findings = overlaptrace.explain(real_traces / name).findings
    assert [each.ranks for each in findings if each.code == "straggler"] == [[rank]]


def test_a_finding_that_gains_nothing_comes_last_and_names_the_limit(real_traces):
    # Rank 4's host takes the whole step, so the job ends no sooner if rank 7 is on time.
    findings = overlaptrace.explain(real_traces / "kineto/dlrm_8_ranks").findings
    assert findings[0].limit is None
    assert findings[-1].limit.startswith("the host on rank 4")
    assert findings[-1].at_stake_per_step_ns > 1e6 > findings[-1].predicted_gain_ns


def test_gemms_of_unknown_size_are_not_compared(real_traces):
    costs = overlaptrace.explain(real_traces / "nsight/ddp_h100_before.sqlite").overlap_cost
    assert all(cost.slowdown_pct < 100 for cost in costs)
