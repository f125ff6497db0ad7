"""Predictions on real traces, against what their timelines show without a graph.

A replay of an unchanged trace proves little, so the tests of a gain's size also show that a graph
with no waits would miss it.
"""

from dataclasses import replace
from functools import cache

import polars as pl
import pytest

import overlaptrace
from overlaptrace.analysis.changes.durations import Scale
from overlaptrace.analysis.changes.options import question_from
from overlaptrace.api import load_simulation
from overlaptrace.model.trace import split_ranks
from tests.analysis import timeline_evidence
from tests.graph import scoring
from tests.graph.programs import gain

pytestmark = pytest.mark.slow

WITH_COMMUNICATION = [
    "kineto/ddp_collective_args.json.gz",
    "kineto/deepseek_dualpipe.json.gz",
    "kineto/dlrm_8_ranks",
    "kineto/nanogpt_8_ranks",
    "kineto/nanogpt_before.json.gz",
    "kineto/nanogpt_hooks.json.gz",
    "kineto/recsys_2022.json.gz",
    "kineto/rocm_resnet_ddp.json.gz",
    "nsight/ddp_2_ranks.sqlite",
    "nsight/ddp_h100_before.sqlite",
    "nsight/ddp_h100_small_buckets.sqlite",
    "nsight/sendrecv_on_compute_stream.sqlite",
]


@pytest.fixture(scope="module")
def real(real_trace):
    return cache(lambda name: load_simulation(real_trace(name)))


def gains_with_and_without_waits(found, trace, factors):
    with scoring.blind_to_waits():
        blind = load_simulation(trace)
    return (each.outcome([Scale(tuple(factors.items()))]).gain_ns for each in (found, blind))


@pytest.mark.parametrize(
    "name",
    [
        "kineto/recsys_2022.json.gz",
        "nsight/ddp_h100_before.sqlite",
        "nsight/schema_2022.sqlite",
        "nsight/sendrecv_on_compute_stream.sqlite",
    ],
)
def test_faster_kernels_gain_at_least_where_the_host_waited_for_them(real, real_trace, name):
    """Kernels 1 % faster gain 1 % of their time on the critical path."""
    trace = real_trace(name)
    least = min(map(timeline_evidence.compute_under_a_blocked_host, split_ranks(trace)))
    most = max(map(timeline_evidence.busy_per_step, split_ranks(trace)))
    ours, blind = gains_with_and_without_waits(real(name), trace, {"kernel:*": 0.99})
    assert 100 * blind < 0.9 * least <= 100 * ours <= 1.05 * most


@pytest.mark.parametrize(
    "name",
    [
        "kineto/nanogpt_before.json.gz",
        "kineto/nanogpt_hooks.json.gz",
        "kineto/rocm_resnet_ddp.json.gz",
    ],
)
def test_a_gpu_bound_job_gains_most_of_its_stalls_if_transfers_take_none(real, real_trace, name):
    trace = real_trace(name)
    stalls = timeline_evidence.stalls_under_communication(trace)
    ours, blind = gains_with_and_without_waits(real(name), trace, {"kernel:nccl*": 0})
    assert blind < 0.75 * stalls <= ours <= 1.05 * stalls  # Some stalls have another cause too.


@pytest.mark.parametrize("name", WITH_COMMUNICATION)
def test_a_faster_link_never_loses_and_a_slower_one_never_gains(real, name):
    """A gain's sign is enforced, so this reads the replays themselves."""
    graph = real(name)
    faster, slower = (
        graph.timing_after(question_from({"link": link}).changes).step_ns for link in ("2x", "0.5x")
    )
    assert faster / 1.001 <= graph.base.step_ns <= slower * 1.001


@pytest.mark.parametrize("name", WITH_COMMUNICATION)
def test_the_replay_and_its_critical_path_are_as_long_as_the_step(real, name):
    result = overlaptrace.predict(real(name))
    limit_pct = 2 if name == "kineto/rocm_resnet_ddp.json.gz" else 0.5
    assert result.replayed_step_ns == pytest.approx(result.measured_step_ns, rel=limit_pct / 100)
    path_ns = sum(item.time_ns for item in result.critical_path)
    # Its one step begins at a different time on each rank.
    is_skewed = name == "kineto/dlrm_8_ranks"
    assert path_ns == pytest.approx(result.replayed_step_ns, rel=0.2 if is_skewed else 0.05)
    assert ("rank that ends last" in " ".join(result.assumptions)) == is_skewed


def test_deepeps_polling_is_not_taken_for_host_work(real):
    """Read as host work the trace still fits, but halving every row gains only 9 %."""
    graph = real("kineto/deepseek_dualpipe.json.gz")
    assert 0.4 < gain(graph, scale="kernel:*=0.5") / graph.replayed.step_ns <= 0.5


def test_recorded_waits_are_found_again_when_hidden(real_traces):
    trace = overlaptrace.load(real_traces / "nsight/ddp_2_ranks.sqlite")
    true, found = (
        scoring.waits_of(load_simulation(each).graph)
        for each in (trace, scoring.without_waits(trace))
    )
    recall, precision = scoring.recall_and_precision(found, true)
    assert recall >= 0.9
    assert precision >= 0.8


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("kineto/two_of_128_ranks", "as in a sampled trace"),
        ("nsight/opaque_cuda_graphs.sqlite", "--cuda-graph-trace=node"),
        ("nsight/ddp_2_ranks_cuda_gpu_trace.csv", "no host calls"),
    ],
)
def test_refusals(real, name, advice):
    with pytest.raises(overlaptrace.InputError, match=f"cannot be replayed: .*{advice}"):
        overlaptrace.predict(real(name))


def test_a_rate_needs_only_the_sizes_of_calls_within_steps(real):
    assert gain(real("kineto/nanogpt_8_ranks"), link="50GB/s") < 0


@pytest.mark.parametrize("name", WITH_COMMUNICATION)
def test_the_measured_step_is_the_typical_one(real, real_explanation, name):
    typical = real_explanation(name).summary.typical.step_ns
    assert real(name).measured.step_ns == pytest.approx(typical, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "selector"),
    [
        ("kineto/nanogpt_8_ranks", "all_gather"),
        ("kineto/deepseek_dualpipe.json.gz", "all_to_all"),
        ("nsight/ddp_2_ranks.sqlite", "all_reduce"),
    ],
)
def test_calls_issued_early_keep_one_order_on_all_ranks_and_lose_nothing(real, name, selector):
    assert gain(real(name), issue_early=selector) >= 0


def test_a_host_whose_synchronising_calls_are_missing_is_still_seen_to_wait(real, real_trace):
    name = "nsight/ddp_h100_before.sqlite"
    trace = real_trace(name)
    calls = trace.calls.filter(~pl.col("kind").str.ends_with("sync"))
    without = load_simulation(replace(trace, calls=calls))
    assert gain(without, scale="*=0.5") == pytest.approx(gain(real(name), scale="*=0.5"), rel=0.02)
