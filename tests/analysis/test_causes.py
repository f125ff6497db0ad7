from collections import Counter

import pytest

import overlaptrace
from tests.traces import ADD, ALL_GATHER, ALL_REDUCE, COMM, COMPUTE, GEMM, Builder


@pytest.fixture
def explain(tmp_path):
    return lambda builder: overlaptrace.explain(builder.write(tmp_path / "t.json"))


def causes(explanation):
    totals = Counter()
    for row in explanation.exposed:
        totals[row.cause] += row.exposed_ns // 1000
    return totals


def stall(next_launch, stream=COMM):
    """A GEMM, 200 µs of all-reduce alone, and another GEMM."""
    builder = Builder().kernel(GEMM, 0, 100, launch=-30)
    builder.kernel(ALL_REDUCE, 100, 300, stream=stream, launch=-20)
    return builder.kernel(GEMM, 302, 400, launch=next_launch)


@pytest.mark.parametrize(
    ("builder", "expected"),
    [
        (stall(-10, COMPUTE), {"same_stream": 200}),
        (stall(-10), {"stream_wait": 200}),
        (stall(295), {"host_late": 200}),
        (stall(150), {"host_late": 50, "stream_wait": 150}),
        (stall(None), {"unknown": 200}),
    ],
)
def test_cause_of_a_stall(explain, builder, expected):
    assert causes(explain(builder)) == expected


def test_stream_wait_names_the_kernel_that_ran_next(explain):
    (row,) = explain(stall(-10)).exposed
    assert row.next_kernel == GEMM
    assert (row.longest.offset_ns, row.longest.end_ns - row.longest.start_ns) == (100_000, 200_000)


def test_tail_although_the_next_step_is_queued(explain):
    assert causes(explain(stall(-10).step(1, -40, -15).step(2, -15, 0))) == {"tail": 200}


def test_a_cast_on_the_communication_stream_does_not_make_it_the_compute_stream(explain):
    builder = stall(-10).kernel(ADD, 90, 100, stream=COMM, launch=-25)
    assert causes(explain(builder)) == {"stream_wait": 200}


def test_a_gap_between_queued_kernels_is_not_a_wait(explain):
    builder = Builder().kernel(ALL_REDUCE, 0, 200, launch=-9)
    builder.kernel(GEMM, 0, 100, launch=-8).kernel(GEMM, 103, 200, launch=-7)
    assert causes(explain(builder)) == {"unknown": 3}


@pytest.mark.parametrize(("waits", "expected"), [(True, "stream_wait"), (False, "unknown")])
def test_recorded_waits_decide(explain, waits, expected):
    builder = Builder().kernel(GEMM, 0, 100, launch=-30).wait(COMM, on=COMPUTE)
    builder.kernel(ALL_REDUCE, 100, 300, launch=-20)
    if waits:
        builder.wait(COMPUTE, on=COMM)
    assert causes(explain(builder.kernel(GEMM, 302, 400, launch=-10))) == {expected: 200}


def test_concurrent_collectives_share_the_exposed_time(explain):
    builder = Builder().kernel(ALL_REDUCE, 0, 100).kernel(ALL_GATHER, 50, 180, stream=21)
    rows = explain(builder).exposed
    assert [(row.collective, row.exposed_ns) for row in rows] == [
        ("all_reduce", 100_000),
        ("all_gather", 80_000),
    ]


def test_on_a_cpu_a_task_is_one_kernel(explain):
    builder = Builder(backend="gloo")
    for number in (1, 2, 3):
        builder.range(f"stream:launch id={number}", number - 9, number - 8.5)
    builder.range("comm:all_to_all id=1 stream=comm", 0, 9000, thread=61)
    builder.range("stream:wait id=2 stream=compute on=1", 0, 9000, thread=60)
    builder.range("compute:attention id=3 stream=compute", 9000, 9900, thread=60)
    builder.op("aten::mm", 9010, 9400, thread=60).op("aten::softmax", 9450, 9890, thread=60)
    (row,) = explain(builder).exposed
    assert (row.cause, row.next_kernel, row.exposed_ns) == ("stream_wait", "attention", 9_000_000)


def steps_with(alone, overlapped, name=GEMM):
    """One kernel in each step, which in the later steps has a gather beside it."""
    builder = Builder()
    for step, time in enumerate([*alone, *overlapped]):
        start = 1000 * step
        builder.step(step, start, start + 1000).kernel(name, start + 10, start + 10 + time)
        if step >= len(alone):
            builder.kernel(ALL_GATHER, start + 10, start + 130)
    return builder


def test_what_overlap_costs(explain):
    (cost,) = explain(steps_with([100] * 4, [150] * 4)).overlap_cost
    assert (cost.alone_count, cost.overlapped_count, cost.slowdown_pct) == (4, 4, 50)
    assert (cost.hidden_ns, cost.lost_ns, cost.net_gain_ns) == (480_000, 200_000, 280_000)


@pytest.mark.parametrize(
    ("name", "grid", "compared"), [(GEMM, 100, 0), (ADD, 1000, 1), (ADD, 264, 0)]
)
def test_calls_at_other_places_are_compared_only_if_the_grid_gives_the_size(
    explain, name, grid, compared
):
    builder = Builder()
    for step, start in enumerate(range(0, 4000, 1000)):
        builder.step(step, start, start + 1000).kernel(name, start, start + 100, grid=grid)
        builder.kernel(name, start + 200, start + 600, grid=grid).kernel(
            ALL_GATHER, start + 200, start + 500
        )
    assert len(explain(builder).overlap_cost) == compared


@pytest.mark.parametrize(
    ("alone", "overlapped"),
    [((10, 40, 100, 180), [150] * 4), ([25] * 4, (170, 45) * 2), ([150] * 4, [50] * 4)],
    ids=["scattered alone", "two sizes overlapped", "far faster overlapped"],
)
def test_a_kernel_of_several_problem_sizes_is_not_compared(explain, alone, overlapped):
    assert explain(steps_with(alone, overlapped)).overlap_cost == []


def test_time_goes_to_the_collective_that_holds_up_compute(explain):
    builder = stall(-10).kernel(ALL_GATHER, 50, 390, stream=21, launch=-25)
    rows = {row.collective: row.exposed_ns // 1000 for row in explain(builder).exposed}
    assert rows == {"all_reduce": 200, "all_gather": 2}


def test_the_edges_of_a_cuda_graph_are_not_recorded_waits(explain):
    builder = Builder().wait(COMM, on=COMPUTE).kernel(GEMM, 0, 100, launch=-30, grid=132)
    same_launch = {"correlation": builder.events[-1]["args"]["correlation"]}
    builder.kernel(ALL_REDUCE, 100, 300, args=same_launch).kernel(GEMM, 302, 400, args=same_launch)
    explanation = explain(builder)
    assert causes(explanation) == {"stream_wait": 200}
    assert [finding.code for finding in explanation.findings] == ["exposed_collective"]
