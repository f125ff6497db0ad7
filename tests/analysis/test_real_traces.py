"""Other people's traces, against figures from a separate implementation."""

import json
from collections import Counter

import pytest

import overlaptrace
from tests.conftest import missing
from tests.traces import cli, codes

pytestmark = pytest.mark.slow

TIMES = ("comm_ns", "compute_ns", "hidden_ns", "exposed_ns")


def test_every_expected_figure(real_traces, real_explanation, subtests):
    if not (real_traces / "expected.json").exists():
        missing("the separate implementation's figures are not among the fetched traces")
    entries = json.loads((real_traces / "expected.json").read_text())
    entries["nsight/ddp_2_ranks_cuda_gpu_trace.csv"] = entries["nsight/ddp_2_ranks.sqlite"]
    assert len(entries) > 10
    for name, expected in entries.items():
        with subtests.test(name):
            explanation = real_explanation(name)
            ranks = overlaptrace.analyze(real_traces / name).ranks
            for found, wanted in zip(ranks, expected, strict=True):
                assert found.rank == wanted["rank"]
                for key in TIMES:
                    assert getattr(found, key) == pytest.approx(wanted[key], rel=1e-4)
                assert found.overlap_pct == pytest.approx(wanted["overlap_pct"], abs=1e-3)
                rows = [row for row in explanation.exposed if row.rank == found.rank]
                assert sum(row.exposed_ns for row in rows) == found.exposed_ns


def test_deepseek(real_traces):
    path = real_traces / "kineto/deepseek_dualpipe.json.gz"
    by_label = Counter()
    for row in overlaptrace.explain(path).exposed:
        by_label[row.label] += row.exposed_ns // 1000
    assert by_label == {
        "dispatch(B)": 1897,
        "combine(B)": 1385,
        "combine(F)": 653,
        "dispatch(F)": 227,
    }
    (rank,) = overlaptrace.analyze(path).ranks
    assert round(100 * rank.wait_ns / rank.comm_ns) == 29
    assert round(rank.steps[0].host_ns / 1e6) == 112
    assert rank.steps[0].duration_ns > 128e6


@pytest.mark.parametrize("name", ["kineto/dlrm_8_ranks", "nsight/ddp_2_ranks.sqlite"])
def test_every_call_of_a_whole_job_is_matched(real_explanation, name):
    explanation = real_explanation(name)
    assert all(row.matched_calls == row.calls for row in explanation.collectives)


def test_nsight_gives_launches_labels_sizes_and_waits(real_traces):
    trace = overlaptrace.load(real_traces / "nsight/ddp_2_ranks.sqlite")
    rows = trace.intervals
    assert rows["launch_ns"].null_count() == 0
    # A 10,000 x 768 embedding in bf16.
    embedding = rows.filter(kind="comm", label="all_reduce grad [token_embeddings.weight]")
    assert embedding.select("bytes", "group_size").rows() == [(15_360_000, 2)] * 2
    # Autograd launches from its own thread, under a range on the main one.
    assert rows.filter(label="backward pass").height > 1000
    assert trace.waits["on_stream"].count() >= 1366
    assert trace.devices["sm_count"].to_list() == [82, 82]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("nsight/opaque_cuda_graphs.sqlite", "opaque_graphs"),
        ("kineto/two_of_128_ranks", "missing_ranks"),
        ("kineto/rocm_resnet_ddp.json.gz", "work_outside_steps"),
    ],
)
def test_warnings(real_traces, name, code):
    assert code in codes(overlaptrace.analyze(real_traces / name))


def test_steps_and_waits_of_old_traces(real_traces):
    old = overlaptrace.load(real_traces / "kineto/resnet_2021_format.json.gz")
    assert old.steps["step"].to_list() == [5, 6, 7, 8, 9, 10]
    assert set(old.intervals["label"].drop_nulls()) == {
        "Optimizer.step#SGD.step",
        "Optimizer.zero_grad#SGD.zero_grad",
    }
    waits = overlaptrace.load(real_traces / "kineto/cuda_sync_events.json.gz").waits
    assert (24, 20, 1385) in waits.select("stream", "on_stream", "on_correlation").rows()


def test_explain_fits_one_screen(real_traces):
    for name in ("kineto/dlrm_8_ranks", "nsight/ddp_2_ranks.sqlite"):
        lines = cli("explain", name, cwd=real_traces).stdout.splitlines()
        assert 15 < len(lines) <= 40
        assert max(map(len, lines)) <= 120
