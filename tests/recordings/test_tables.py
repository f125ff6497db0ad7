"""Groups, axes, phases, peers and frameworks in real traces of PyTorch's own parallelism."""

from collections import Counter

import polars as pl
import pytest

import overlaptrace
from overlaptrace.analysis.findings.frameworks import frameworks_in
from overlaptrace.model.trace import split_ranks
from tests.recordings.catalogue import FROZEN, STEPS
from tests.traces import calls_of

pytestmark = pytest.mark.slow


def calls_in_a_step(rank, *columns):
    """How often each combination of values occurs. It must be the same in every step."""
    steps = calls_of(rank).calls.partition_by("step")
    first, *others = (Counter(step.select(columns).rows()) for step in steps)
    assert others == [first] * (STEPS - 1)
    return first


def test_fsdp():
    for rank in split_ranks(overlaptrace.load(FROZEN / "fsdp-no-prefetch")):
        assert frameworks_in(rank) == {"fsdp2"}
        assert rank.groups["description", "axis"].rows() == [("mesh_dp", "fsdp")]
        # gloo runs a reduce-scatter as an all-reduce.
        assert calls_in_a_step(rank, "axis", "phase", "collective") == {
            ("fsdp", "forward", "all_gather"): 8,
            ("fsdp", "backward", "all_gather"): 8,
            ("fsdp", "backward", "all_reduce"): 8,
        }
        assert not rank.ranges["name"].str.contains("forward_prefetch").any()
        products = rank.intervals.filter(category="gemm")["phase"]
        # The first layer needs no gradient for its input.
        assert Counter(products) == {"forward": 8 * STEPS, "backward": 15 * STEPS}


def test_a_mesh():
    for number, rank in enumerate(split_ranks(overlaptrace.load(FROZEN / "mesh-slow-loader"))):
        assert frameworks_in(rank) == {"fsdp2", "dtensor"}
        pair = number // 2 * 2
        assert dict(rank.groups["axis", "ranks"].rows()) == {
            None: [0, 1, 2, 3],
            "fsdp": [number % 2, number % 2 + 2],
            "tp": [pair, pair + 1],
        }
        assert calls_in_a_step(rank, "axis", "phase", "collective", "group_size") == {
            ("fsdp", "forward", "all_gather", 2): 3,
            ("fsdp", "backward", "all_gather", 2): 3,
            ("fsdp", "backward", "all_reduce", 2): 3,
            ("tp", "forward", "all_reduce", 2): 3,
            ("tp", "backward", "all_reduce", 2): 2,
        }
        by_label = rank.intervals.filter(pl.col("label").str.contains("Optimizer.step|DataLoader"))
        phases = by_label.select(pl.col("label").str.head(9), "phase")
        assert set(phases.rows()) == {("Optimizer", "optimizer"), ("enumerate", None)}


def test_a_pipeline():
    first, last = split_ranks(overlaptrace.load(FROZEN / "pipeline-heavy-stage"))
    assert frameworks_in(first) == frameworks_in(last) == {"pipelining"}
    columns, size = ("axis", "phase", "collective", "peer", "bytes"), 128 * 512 * 4
    assert calls_in_a_step(first, *columns) == {
        ("pp", "forward", "send", 1, size): 8,
        ("pp", "backward", "recv", 1, size): 8,
    }
    assert calls_in_a_step(last, *columns) == {
        ("pp", "forward", "recv", 0, size): 8,
        ("pp", "backward", "send", 0, size): 8,
    }


def test_ddp_sends_the_same_bytes_whatever_its_buckets():
    runs = (FROZEN / "ddp-small-buckets", FROZEN / "ddp-one-bucket")
    small, one = (overlaptrace.analyze(run).summary for run in runs)
    # The gradients of twelve 512 x 512 layers and their biases.
    assert small.step_comm_bytes == one.step_comm_bytes == 12 * 513 * 512 * 4
    assert one.overlap_pct < 10
    assert small.overlap_pct > 50


def test_a_loop_that_marks_its_own_steps():
    summary = overlaptrace.analyze(FROZEN / "capture-loop").summary
    assert (summary.ranks, summary.steps, summary.step_comm_bytes) == (2, STEPS, 512 * 512 * 4)
