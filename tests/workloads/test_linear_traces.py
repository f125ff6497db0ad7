"""What runs beside what, read from captured traces.

That a pair never overlaps is certain, and is asserted of every step and rank. That a pair does
overlap needs the operating system to run both threads, so one step or rank that shows it is enough.
"""

import polars as pl
import pytest

import overlaptrace
from tests.workloads.ranks import trace_workload

LINEAR = "reference_workloads.overlapped_linear.workload:WORKLOAD"
MXFP8 = "reference_workloads.overlapped_linear.mxfp8_workload:WORKLOAD"
RANKS, STEPS = 2, 4
BLOCK = {"sequence": 128, "batch": 2, "hidden": 512, "ffn": 1024, "heads": 4}
ACTIVATION_BYTES = 128 * 2 * 512 * 4
LAYER = {"sequence": 256, "batch": 2, "hidden": 256, "ffn": 8192}
ELEMENTS = 256 * 2 * 256

BULK = {
    ("qkv dgrad", "all_gather"),
    ("qkv wgrad", "reduce_scatter"),
    ("fc1 dgrad", "all_gather"),
    ("fc1 wgrad", "reduce_scatter"),
}
GATHERS = ["qkv fprop", "fc1 fprop", "proj dgrad", "fc2 dgrad"]
SCATTERS = ["proj fprop", "fc2 fprop"]


@pytest.fixture
def capture(tmp_path):
    def rows(workload, variant, settings, link_rate):
        folder = tmp_path / variant
        trace_workload(workload, variant, folder, settings, steps=STEPS, link_rate=link_rate)
        return overlaptrace.load(folder).intervals

    return rows


def transfers(rows):
    return rows.filter(pl.col("kind") == "comm", pl.col("label") != "replicated gradients")


def beside_gemms(rows):
    """Each transfer that overlaps a GEMM, with that GEMM's label as `label_gemm`."""
    gemms = rows.filter(pl.col("name").is_in(["aten::mm", "aten::addmm", "aten::matmul"]))
    pairs = transfers(rows).join(gemms, on="rank", suffix="_gemm")
    return pairs.filter(
        pl.col("start_ns") < pl.col("end_ns_gemm"), pl.col("start_ns_gemm") < pl.col("end_ns")
    )


def hidden_by_own_gemm(rows):
    pairs = beside_gemms(rows).filter(pl.col("label") == pl.col("label_gemm"))
    return set(pairs.select("label", "collective").iter_rows())


def traffic(rows):
    """{(label, collective, bytes): transfers per step and rank}"""
    counts = transfers(rows).group_by("label", "collective", "bytes").len()
    return {tuple(key): count / (RANKS * STEPS) for *key, count in counts.iter_rows()}


@pytest.mark.slow
def test_with_the_knob_off_only_the_four_bulk_collectives_overlap(capture):
    rows = capture(LINEAR, "baseline", BLOCK, 50e6)
    blocking = [(name, "all_gather") for name in GATHERS]
    blocking += [(name, "reduce_scatter") for name in SCATTERS]
    assert traffic(rows) == {(*key, ACTIVATION_BYTES): 1 for key in [*BULK, *blocking]}
    assert hidden_by_own_gemm(rows) == BULK
    assert set(beside_gemms(rows).select("label", "collective").iter_rows()) == BULK


@pytest.mark.slow
def test_with_the_knob_on_all_ten_overlap_and_move_the_same_data(capture):
    rows = capture(LINEAR, "overlapped", BLOCK, 50e6)
    expected = {
        **{(*key, ACTIVATION_BYTES): 1 for key in BULK},
        **{(name, "send_recv", ACTIVATION_BYTES // RANKS): RANKS - 1 for name in GATHERS},
        **{(name, "reduce_scatter", ACTIVATION_BYTES // 4): 4 for name in SCATTERS},
    }
    assert traffic(rows) == expected
    assert hidden_by_own_gemm(rows) == {key[:2] for key in expected}


@pytest.mark.slow
def test_the_configuration_sets_method_and_splits_by_gemm(capture):
    cfg = {
        "fc1_fprop": {"aggregate": True},
        "fc2_fprop": {"method": "ring_exchange"},
        "fc1_dgrad": {"method": "pipeline", "num_splits": 2},
    }
    settings = {**BLOCK, "model": "mlp", "ub_tp_comm_overlap_cfg": cfg}
    rows = capture(LINEAR, "overlapped", settings, 50e6)
    assert traffic(rows) == {
        ("fc1 fprop", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc2 fprop", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc2 dgrad", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc1 dgrad", "all_gather", ACTIVATION_BYTES): 1,
        ("fc1 dgrad", "reduce_scatter", ACTIVATION_BYTES // 2): 2,
    }
    hidden = hidden_by_own_gemm(rows)
    assert ("fc2 fprop", "send_recv") in hidden
    # Aggregated, two ranks have only the first swap, and no GEMM can start before it ends.
    assert ("fc1 fprop", "send_recv") not in hidden


@pytest.mark.slow
def test_the_mxfp8_wgrad_gather_moves_to_the_ring_stream_and_under_dgrad(capture):
    before, after = (capture(MXFP8, name, LAYER, 2e6) for name in ("baseline", "overlapped"))
    expected = {
        ("fc2 fprop", "send_recv", 2 * ELEMENTS // RANKS): 1,
        ("fc2 dgrad", "all_gather", ELEMENTS // 32): 1,
        ("fc2 dgrad", "send_recv", ELEMENTS // RANKS): 1,
        ("fc2 wgrad", "all_gather", ELEMENTS // 32): 1,
        ("fc2 wgrad", "all_gather", ELEMENTS): 1,
    }
    assert traffic(before) == traffic(after) == expected

    def on_ring_stream(rows):
        ring = transfers(rows).filter(label="fc2 dgrad", collective="send_recv")
        return transfers(rows).filter(label="fc2 wgrad").join(ring, ["rank", "stream"], "semi")

    assert on_ring_stream(before).is_empty()
    assert on_ring_stream(after).height == 2 * RANKS * STEPS
    assert beside_gemms(before).filter(label="fc2 wgrad").is_empty()
    under = beside_gemms(after).filter(label="fc2 wgrad", bytes=ELEMENTS)
    assert set(under["label_gemm"]) == {"fc2 dgrad"}
