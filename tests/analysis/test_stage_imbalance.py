"""A pipeline's stage that has more to do, against one that may only run on a slower device."""

import pytest

import overlaptrace
from tests.simulator import Pipeline, simulate
from tests.traces import Builder

pytestmark = pytest.mark.slow

MS, MICRO_BATCHES = 1000, 8


def gemms(count, each_ms=10):
    return [("aten::mm", each_ms)] * count


def imbalances(explanation):
    return [each for each in explanation.findings if each.code == "stage_imbalance"]


def two_stages_on_a_cpu(folder, *stages):
    """Each stage is the operators of one micro-batch. The first sends its result to the second."""
    first, second = traces = [Builder(rank, 2, backend="gloo") for rank in range(2)]
    clocks = [0, 0]

    def compute(rank):
        for name, time_ms in stages[rank]:
            traces[rank].op(name, clocks[rank], clocks[rank] + time_ms * MS)
            clocks[rank] += time_ms * MS

    for _ in range(MICRO_BATCHES):
        compute(0)
        arrived = max(clocks) + MS
        first.range("gloo:send", clocks[0], arrived)
        second.range("gloo:recv", clocks[1], arrived)
        clocks[:] = arrived, arrived
        compute(1)
    for rank, trace in enumerate(traces):
        trace.step(0, 0, max(clocks)).write(folder / f"{rank}.json")
    return folder


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize(
    ("operators", "busy_ms", "doubts_the_device"),
    [
        pytest.param(gemms(6), 60, False, id="more layers"),
        pytest.param(gemms(8, 7), 56, False, id="more layers on a faster core"),
        pytest.param(gemms(4, 15), 60, True, id="wider layers, or a slower core"),
        pytest.param([*gemms(4), ("aten::mm", 20)], 60, False, id="a large output layer"),
        pytest.param([*gemms(4), ("aten::_log_softmax", 20)], 60, False, id="a costly loss"),
        pytest.param([("aten::embedding", 60)], 60, False, id="no GEMM"),
    ],
)
def test_a_stage_that_is_busy_for_longer(tmp_path, stage, operators, busy_ms, doubts_the_device):
    stages = [operators if each == stage else gemms(4) for each in range(2)]
    explanation = overlaptrace.explain(two_stages_on_a_cpu(tmp_path, *stages))
    assert [each.ranks for each in explanation.stages] == [[0], [1]]
    (found,) = imbalances(explanation)
    assert found.ranks == [stage]
    assert f"busy for {MICRO_BATCHES * busy_ms} ms a step, against 320 ms" in found.message
    assert ("look for a slow device first" in found.message) == doubts_the_device


@pytest.mark.parametrize(
    "operators", [gemms(4), gemms(8, 5), gemms(1, 40), [("aten::embedding", 40)], gemms(4, 10.4)]
)
def test_stages_that_take_as_long_are_balanced_whatever_they_compute(tmp_path, operators):
    explanation = overlaptrace.explain(two_stages_on_a_cpu(tmp_path, gemms(4), operators))
    assert [each.ranks for each in explanation.stages] == [[0], [1]]
    assert imbalances(explanation) == []


def test_a_slow_gpu_is_not_taken_for_more_layers(tmp_path):
    slow_gpu = simulate(Pipeline(slow_gpu={1: 1.4})).write(tmp_path / "slow")
    more_layers = simulate(Pipeline(extra_layers={1: 2})).write(tmp_path / "more")
    (slow,) = imbalances(overlaptrace.explain(slow_gpu))
    (more,) = imbalances(overlaptrace.explain(more_layers))
    assert "GEMM takes 1.4 times as long as theirs" in slow.message
    assert "GEMM" not in more.message
