"""Real traces replay, or are refused with the reason."""

from functools import cache

import pytest

import overlaptrace
from tests.graph import scoring
from tests.graph.programs import gain

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real(real_traces):
    return cache(lambda name: overlaptrace.load_graph(real_traces / name, settings={"jobs": 1}))


@pytest.mark.parametrize(
    ("name", "limit_pct"),
    [
        ("nsight/ddp_2_ranks.sqlite", 0.5),
        ("nsight/sendrecv_on_compute_stream.sqlite", 0.5),
        ("nsight/ddp_h100_before.sqlite", 0.5),
        ("kineto/dlrm_8_ranks", 0.5),
        ("kineto/deepseek_dualpipe.json.gz", 0.5),
        ("kineto/recsys_2022.json.gz", 0.5),
        ("kineto/nanogpt_before.json.gz", 0.5),
        ("kineto/rocm_resnet_ddp.json.gz", 2),
    ],
)
def test_it_fits_and_needs_its_waits_to(real, name, limit_pct):
    result = overlaptrace.predict(real(name))
    assert result.replayed_step_ns == pytest.approx(result.measured_step_ns, rel=limit_pct / 100)
    path_ns = sum(item.time_ns for item in result.critical_path)
    # Its one step begins at a different time on each rank.
    is_skewed = name == "kineto/dlrm_8_ranks"
    assert path_ns == pytest.approx(result.replayed_step_ns, rel=0.2 if is_skewed else 0.05)
    assert ("rank that ends last" in " ".join(result.assumptions)) == is_skewed
    assert scoring.error_without(real(name), scoring.WAIT_EDGES) < -1
    assert gain(real(name), link="2x") >= 0 >= gain(real(name), link="0.5x")


@pytest.mark.parametrize("name", ["kineto/recsys_2022.json.gz", "nsight/ddp_2_ranks.sqlite"])
def test_the_fit_needs_the_hosts_edges(real, name):
    assert scoring.error_without(real(name), scoring.HOST_EDGES) < -10


def test_deepeps_polling_is_not_taken_for_host_work(real):
    """Read as host work the trace still fits, but halving every row gains only 9 %."""
    graph = real("kineto/deepseek_dualpipe.json.gz")
    assert 0.4 < gain(graph, scale="kernel:*=0.5") / graph.replayed.step_ns <= 0.5


def test_recorded_waits_are_found_again_when_hidden(real_traces):
    trace = overlaptrace.load(real_traces / "nsight/ddp_2_ranks.sqlite")
    true, found = (
        scoring.waits_of(overlaptrace.load_graph(each).graph)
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
