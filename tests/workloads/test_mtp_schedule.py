"""The order of mtp-1f1b's work: in its tables, across stages, and in captured traces."""

from collections import Counter

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from reference_workloads.mtp_1f1b import schedule
from reference_workloads.mtp_1f1b.pipeline import slots
from reference_workloads.mtp_1f1b.workload import WORKLOAD
from tests.workloads.dependencies import side_by_side
from tests.workloads.ranks import trace_workload

TARGET = "reference_workloads.mtp_1f1b.workload:WORKLOAD"
TINY = {"micro_batches": 3, "sequence": 64, "hidden": 32, "expert_hidden": 32}


def finish_time(order, combine, attention):
    """When one layer pair ends, on two first-in-first-out streams. Other nodes take 1."""
    lengths = {(schedule.F, "moe_combine"): combine, (schedule.B, "attn"): attention}
    free, ready = Counter(), Counter()
    for run, name in order:
        stream, forward = name.startswith("moe_"), run is schedule.F
        end = max(free[stream], ready[forward]) + lengths.get((run, name), 1)
        free[stream] = end
        if run is not schedule.W:  # Nothing waits for a weight gradient.
            ready[forward] = end
    return max(free.values())


@given(st.integers(1, 50), st.integers(1, 50))
def test_the_reorder_saves_the_shorter_of_the_combine_and_the_attention(combine, attention):
    before, after = (
        finish_time(order, combine, attention) for order in (schedule.BASELINE, schedule.REORDERED)
    )
    assert before - after == min(combine, attention)


@given(st.integers(1, 50), st.integers(1, 50))
def test_early_release_leaves_the_reorder_nothing_to_save(combine, attention):
    before, after = (
        finish_time(schedule.release_attention_early(order), combine, attention)
        for order in (schedule.BASELINE, schedule.REORDERED)
    )
    assert before == after > combine + attention


def test_slots_on_one_stage():
    assert slots(0, 1, 1, 3) == [
        ((0, 0), None),
        ((1, 0), (0, 0)),
        ((2, 0), (1, 0)),
        (None, (2, 0)),
    ]


def test_slots_on_the_last_of_two_stages_with_two_chunks():
    forwards, backwards = zip(*slots(1, 2, 2, 4), strict=True)
    assert forwards == ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (3, 0), (2, 1), (3, 1), *[None] * 3)
    assert backwards == (
        *[None] * 3,
        (0, 1),
        (1, 1),
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 1),
        (2, 0),
        (3, 0),
    )


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 9))
def test_no_pipeline_deadlocks(stages, chunks, count):
    """Even though a slot starts only with both inputs there, and delivers only at its end."""
    micro_batches = count * stages if chunks > 1 else count
    queues = [slots(stage, stages, chunks, micro_batches) for stage in range(stages)]
    # A micro-batch's progress counts its forwards along the model, then its backwards.
    progress = [0] * micro_batches
    length = 2 * stages * chunks

    def advance(stage):
        forward, backward = queues[stage][0]
        turns = [(forward[0], forward[1] * stages + stage)] if forward else []
        turns += [(backward[0], length - 1 - backward[1] * stages - stage)] if backward else []
        if any(progress[micro_batch] != turn for micro_batch, turn in turns):
            return False
        for micro_batch, _ in turns:
            progress[micro_batch] += 1
        return queues[stage].pop(0)

    while any(advance(stage) for stage in range(stages) if queues[stage]):
        pass
    assert progress == [length] * micro_batches


def capture(folder, variant, ranks=2, **settings):
    return trace_workload(TARGET, variant, folder, {**TINY, **settings}, ranks=ranks)


def beside_each(folder, label):
    """For each all-to-all with this label, rank by rank: the compute that may run beside it."""
    transfers = overlaptrace.load(folder).intervals.filter(collective="all_to_all", label=label)
    pairs = side_by_side(folder)
    return [
        set(pairs.filter(rank=rank, correlation=entry)["label_compute"])
        for rank, entry in sorted(transfers.select("rank", "correlation").iter_rows())
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "early_release", "decoder_hidden", "mtp_hidden"),
    [
        ("serial", False, False, False),
        ("baseline", False, True, False),
        ("reordered", False, True, True),
        ("reordered", True, False, False),
    ],
)
def test_which_forward_combines_run_under_the_attention_backward(
    tmp_path, variant, early_release, decoder_hidden, mtp_hidden
):
    capture(tmp_path, variant, early_attn_memory_release=early_release)
    under = ["attn backward" in labels for labels in beside_each(tmp_path, "moe_combine forward")]
    # On each of 2 ranks, 3 micro-batches have the decoder layer's combine and then the MTP layer's.
    # The first has no backward pass beside it.
    assert under == [False, False, *[decoder_hidden, mtp_hidden] * 2] * 2


@pytest.mark.slow
@pytest.mark.parametrize("delay_wgrad", [False, True])
def test_delayed_weight_gradients_run_under_the_backward_dispatch(tmp_path, delay_wgrad):
    settings = {"micro_batches": 1, "delay_wgrad": delay_wgrad}
    capture(tmp_path, "baseline", **settings)
    beside = beside_each(tmp_path, "moe_dispatch backward")
    assert beside == [{"mlp wgrad"} if delay_wgrad else set()] * 4  # Two layers on each rank.


@pytest.mark.slow
def test_stages_exchange_one_activation_and_one_gradient_per_boundary(tmp_path):
    settings = {"pipeline_stages": 2, "virtual_stages": 2, "layers": 3, "micro_batches": 2}
    rows = overlaptrace.load(capture(tmp_path, "reordered", ranks=4, **settings)).intervals
    transfers = rows.filter(pl.col("collective").is_in(["send", "recv"]))
    assert set(transfers["bytes"]) == {64 * 32 * 4}
    # The four chunks lie on stages 0, 1, 0, 1: two boundaries lead to stage 1, and one back.
    assert dict(transfers.filter(rank=0).group_by("label").len().iter_rows()) == {
        "pipeline_send forward": 4,
        "pipeline_recv forward": 2,
        "pipeline_send backward": 2,
        "pipeline_recv backward": 4,
    }


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({}, 1, "use at least 2 ranks"),
        ({}, 3, r"experts must be a multiple of 3 \(the ranks on a stage\), not 4"),
        ({"layers": 0}, 2, "layers must be at least 1"),
        ({"learning_rate": float("nan")}, 2, "learning_rate must be a finite number"),
        ({"top_k": 5}, 2, "at most experts"),
        ({"heads": 64}, 2, "hidden must be a multiple of 128"),
        ({"dtype": "half"}, 2, "float32 or bfloat16"),
        ({"mxfp8": True, "shared_hidden": 48}, 2, "shared_hidden must be a multiple of 32"),
        ({"pipeline_stages": 2}, 2, "use at least 4 ranks"),
        ({"pipeline_stages": 2}, 5, "number of ranks must be a multiple of 2"),
        ({"virtual_stages": 2}, 2, "needs pipeline_stages above 1"),
        ({"pipeline_stages": 4, "virtual_stages": 2}, 8, "micro_batches must be a multiple of 4"),
        ({"pipeline_stages": 3}, 6, "layers must be at least 2, not 1"),
    ],
)
def test_sizes_that_cannot_run_are_refused(settings, ranks, message):
    with pytest.raises(ValueError, match=message):
        WORKLOAD.check("reordered", settings, ranks, "cpu")


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cpu", 4), ("cuda", 2), ("cuda", 8)])
def test_the_defaults_can_run(device, ranks):
    WORKLOAD.check("reordered", WORKLOAD.defaults(device), ranks, device)
