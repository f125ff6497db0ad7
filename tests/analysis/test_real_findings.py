"""On public traces, each finding shows in the timeline, and what plainly shows there is found."""

from statistics import median

import pytest

from tests.analysis import timeline_evidence
from tests.analysis.knobs import foreign_knobs

pytestmark = pytest.mark.slow

SEVERAL_RANKS = [
    "kineto/dlrm_8_ranks",
    "kineto/nanogpt_8_ranks",
    "kineto/two_of_128_ranks",
    "nsight/ddp_2_ranks.sqlite",
    "nsight/ddp_2_ranks_cuda_gpu_trace.csv",
    "nsight/sendrecv_on_compute_stream.sqlite",
]
ONE_RANK = [
    "kineto/cuda_sync_events.json.gz",
    "kineto/ddp_collective_args.json.gz",
    "kineto/deepseek_dualpipe.json.gz",
    "kineto/nanogpt_before.json.gz",
    "kineto/nanogpt_hooks.json.gz",
    "kineto/recsys_2022.json.gz",
    "kineto/resnet_2021_format.json.gz",
    "kineto/rocm_resnet_ddp.json.gz",
    "kineto/vllm_graph_no_comm.json.gz",
    "nsight/ddp_h100_before.sqlite",
    "nsight/ddp_h100_small_buckets.sqlite",
    "nsight/no_memcpy_table.sqlite",
    "nsight/opaque_cuda_graphs.sqlite",
    "nsight/schema_2022.sqlite",
]


@pytest.fixture
def explained(real_trace, real_explanation):
    return lambda name: (real_trace(name), real_explanation(name))


@pytest.mark.parametrize("name", SEVERAL_RANKS + ONE_RANK)
def test_every_finding_shows_in_the_timeline(explained, name):
    trace, explanation = explained(name)
    for finding in explanation.findings:
        assert getattr(timeline_evidence, finding.code)(trace, finding), finding.code
        assert foreign_knobs(finding.remedy, explanation.frameworks) == []
        assert finding.predicted_gain_ns < explanation.summary.budget.step_ns
    held = sum(finding.at_stake_per_step_ns for finding in explanation.findings)
    budget = explanation.summary.budget
    assert held <= budget.exposed_ns + budget.idle_ns


def test_every_job_whose_gpus_starve_leads_with_the_host(explained):
    leading = {
        name: [finding.code for finding in explanation.findings[:1]]
        for name in SEVERAL_RANKS + ONE_RANK
        for trace, explanation in [explained(name)]
        if median(timeline_evidence.starved_shares(trace)) > 0.15
    }
    # Its host waits for every kernel, so launching faster would not help.
    assert leading.pop("nsight/schema_2022.sqlite") == ["host_stall"]
    assert len(leading) >= 5
    assert {code for (code,) in leading.values()} == {"host_bound", "host_stall"}


@pytest.mark.parametrize("name", SEVERAL_RANKS)
def test_a_rank_is_named_if_it_spends_far_less_time_in_collectives(explained, name):
    trace, explanation = explained(name)
    (rank, least), *others = timeline_evidence.times_in_collectives(trace).most_common()[::-1]
    stands_out = least < 0.6 * median(time for _, time in others)
    named = [each.ranks for each in explanation.findings if each.code == "straggler"]
    assert [rank in each for each in named] == [True] * stands_out


def test_ranks_that_are_late_together_are_levelled_together(explained):
    first = explained("kineto/nanogpt_8_ranks")[1].findings[0]
    assert (first.code, first.ranks) == ("straggler", [0, 1, 2])
    assert "host" in first.message


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("kineto/deepseek_dualpipe.json.gz", "kernel_gaps"),
        ("kineto/rocm_resnet_ddp.json.gz", "link_bound"),
    ],
)
def test_a_busy_gpu_can_still_have_a_finding(explained, name, code):
    assert [finding.code for finding in explained(name)[1].findings] == [code]


@pytest.mark.parametrize(
    "name",
    [
        "kineto/nanogpt_before.json.gz",
        "kineto/nanogpt_hooks.json.gz",
        "kineto/vllm_graph_no_comm.json.gz",
        "nsight/ddp_h100_before.sqlite",
        "nsight/ddp_h100_small_buckets.sqlite",
        "nsight/no_memcpy_table.sqlite",
        "nsight/opaque_cuda_graphs.sqlite",
    ],
)
def test_no_finding_where_the_gpu_is_busy_or_its_kernels_are_missing(explained, name):
    assert explained(name)[1].findings == []


def test_gemms_of_unknown_size_are_not_compared(explained):
    costs = explained("nsight/ddp_h100_before.sqlite")[1].overlap_cost
    assert all(cost.slowdown_pct < 100 for cost in costs)
