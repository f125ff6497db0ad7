"""What the linears send, and which GEMMs their waits leave free to run beside it."""

import polars as pl
import pytest

import overlaptrace
from tests.workloads.dependencies import side_by_side
from tests.workloads.ranks import trace_workload

LINEAR = "reference_workloads.overlapped_linear.workload:WORKLOAD"
MXFP8 = "reference_workloads.overlapped_linear.mxfp8_workload:WORKLOAD"
RANKS = 2
BLOCK = {"sequence": 128, "batch": 2, "hidden": 64, "ffn": 128, "heads": 4}
ACTIVATION_BYTES = 128 * 2 * 64 * 4
LAYER = {"sequence": 256, "batch": 2, "hidden": 256, "ffn": 128}
ELEMENTS = 256 * 2 * 256

BULK = {
    ("qkv dgrad", "all_gather"),
    ("qkv wgrad", "reduce_scatter"),
    ("fc1 dgrad", "all_gather"),
    ("fc1 wgrad", "reduce_scatter"),
}
GATHERS = ["qkv fprop", "fc1 fprop", "proj dgrad", "fc2 dgrad"]
SCATTERS = ["proj fprop", "fc2 fprop"]


def transfers(folder):
    rows = overlaptrace.load(folder).intervals
    return rows.filter(pl.col("kind") == "comm", pl.col("label") != "replicated gradients")


def beside_gemms(folder):
    """Each transfer that may run beside a GEMM, with that GEMM's label as `label_compute`."""
    return side_by_side(folder).filter(category_compute="gemm")


def hidden_by_own_gemm(folder):
    """The transfers that, on every rank, may run beside a GEMM of their own label."""
    pairs = beside_gemms(folder).filter(pl.col("label") == pl.col("label_compute"))
    first, second = (
        set(pairs.filter(rank=rank).select("label", "collective").iter_rows()) for rank in (0, 1)
    )
    assert first == second
    return first


def traffic(folder):
    """{(label, collective, bytes): transfers per step and rank}"""
    counts = transfers(folder).group_by("label", "collective", "bytes").len()
    return {tuple(key): count / RANKS for *key, count in counts.iter_rows()}


@pytest.mark.slow
def test_with_the_knob_off_only_the_four_bulk_collectives_overlap(tmp_path):
    folder = trace_workload(LINEAR, "baseline", tmp_path, BLOCK)
    blocking = [(name, "all_gather") for name in GATHERS]
    blocking += [(name, "reduce_scatter") for name in SCATTERS]
    assert traffic(folder) == {(*key, ACTIVATION_BYTES): 1 for key in [*BULK, *blocking]}
    assert hidden_by_own_gemm(folder) == BULK
    assert set(beside_gemms(folder).select("label", "collective").iter_rows()) == BULK


@pytest.mark.slow
def test_with_the_knob_on_all_ten_overlap_and_move_the_same_data(tmp_path):
    folder = trace_workload(LINEAR, "overlapped", tmp_path, BLOCK)
    expected = {
        **{(*key, ACTIVATION_BYTES): 1 for key in BULK},
        **{(name, "send_recv", ACTIVATION_BYTES // RANKS): RANKS - 1 for name in GATHERS},
        **{(name, "reduce_scatter", ACTIVATION_BYTES // 4): 4 for name in SCATTERS},
    }
    assert traffic(folder) == expected
    assert hidden_by_own_gemm(folder) == {key[:2] for key in expected}


@pytest.mark.slow
def test_the_configuration_sets_method_and_splits_by_gemm(tmp_path):
    cfg = {
        "fc1_fprop": {"aggregate": True},
        "fc2_fprop": {"method": "ring_exchange"},
        "fc1_dgrad": {"method": "pipeline", "num_splits": 2},
    }
    settings = {**BLOCK, "model": "mlp", "ub_tp_comm_overlap_cfg": cfg}
    folder = trace_workload(LINEAR, "overlapped", tmp_path, settings)
    assert traffic(folder) == {
        ("fc1 fprop", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc2 fprop", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc2 dgrad", "send_recv", ACTIVATION_BYTES // 2): 1,
        ("fc1 dgrad", "all_gather", ACTIVATION_BYTES): 1,
        ("fc1 dgrad", "reduce_scatter", ACTIVATION_BYTES // 2): 2,
    }
    hidden = hidden_by_own_gemm(folder)
    assert ("fc2 fprop", "send_recv") in hidden
    # Aggregated, two ranks have only the first swap, and no GEMM can start before it ends.
    assert ("fc1 fprop", "send_recv") not in hidden


@pytest.mark.slow
def test_the_mxfp8_wgrad_gather_moves_to_the_ring_stream_and_under_dgrad(tmp_path):
    before, after = (
        trace_workload(MXFP8, name, tmp_path / name, LAYER) for name in ("baseline", "overlapped")
    )
    expected = {
        ("fc2 fprop", "send_recv", 2 * ELEMENTS // RANKS): 1,
        ("fc2 dgrad", "all_gather", ELEMENTS // 32): 1,
        ("fc2 dgrad", "send_recv", ELEMENTS // RANKS): 1,
        ("fc2 wgrad", "all_gather", ELEMENTS // 32): 1,
        ("fc2 wgrad", "all_gather", ELEMENTS): 1,
    }
    assert traffic(before) == traffic(after) == expected

    def on_ring_stream(folder):
        ring = transfers(folder).filter(label="fc2 dgrad", collective="send_recv")
        return transfers(folder).filter(label="fc2 wgrad").join(ring, ["rank", "stream"], "semi")

    assert on_ring_stream(before).is_empty()
    assert on_ring_stream(after).height == 2 * RANKS
    assert beside_gemms(before).filter(label="fc2 wgrad").is_empty()
    under = beside_gemms(after).filter(label="fc2 wgrad", bytes=ELEMENTS)
    assert set(under["label_compute"]) == {"fc2 dgrad"}
