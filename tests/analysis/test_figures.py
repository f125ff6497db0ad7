import msgspec
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from tests.traces import (
    ALL_GATHER,
    ALL_REDUCE,
    GEMM,
    REDUCE_SCATTER,
    Builder,
    codes,
    message,
    simple,
)


def steps_of(builder, tmp_path, **options):
    return overlaptrace.analyze(builder.write(tmp_path / "t.json"), **options).ranks[0].steps


work = st.lists(
    st.tuples(
        st.sampled_from([GEMM, ALL_REDUCE]),
        st.integers(1, 3),
        st.integers(0, 80),
        st.integers(1, 30),
    ),
    min_size=1,
    max_size=10,
    unique_by=lambda row: row[1:3],
)


@pytest.mark.slow
@given(work)
def test_figures_match_a_count_of_microseconds(tmp_path, rows):
    builder = Builder()
    held = {GEMM: set(), ALL_REDUCE: set()}
    busy = set()
    # A collective wholly inside a GEMM shows that their stream id stands for several streams.
    merged = {
        stream
        for name, stream, start, length in rows
        for other, its_stream, its_start, its_length in rows
        if (name, other, stream) == (ALL_REDUCE, GEMM, its_stream)
        and its_start <= start <= its_start + its_length - length
    }
    for name, stream, start, length in sorted(rows, key=lambda row: row[2]):
        builder.kernel(name, start, start + length, stream=stream, launch=start - 3)
        lane = (stream, name if stream in merged else None)
        own = {time for time in range(start, start + length) if (lane, time) not in busy}
        held[name] |= own
        busy |= {(lane, time) for time in own}
    path = builder.write(tmp_path / "t.json")
    (rank,) = overlaptrace.analyze(path).ranks
    exposed = 1000 * len(held[ALL_REDUCE] - held[GEMM])
    assert (rank.comm_ns, rank.compute_ns) == (1000 * len(held[ALL_REDUCE]), 1000 * len(held[GEMM]))
    assert rank.exposed_ns == exposed
    assert sum(operation.exposed_ns for operation in rank.operations) == exposed
    assert sum(row.exposed_ns for row in overlaptrace.explain(path).exposed) == exposed


def test_work_belongs_to_the_step_that_launched_it(tmp_path):
    builder = Builder().step(1, 0, 10).step(2, 10, 20)
    builder.kernel(GEMM, 0, 8, launch=-5)  # Launched before the first step.
    builder.kernel(GEMM, 8, 50, launch=1).kernel(ALL_REDUCE, 40, 70, launch=2, thread=99)
    builder.kernel(GEMM, 60, 100, launch=11)
    first, second = steps_of(builder, tmp_path)
    assert (first.comm_ns, first.hidden_ns, first.compute_ns) == (30_000, 20_000, 42_000)
    assert (first.host_ns, first.duration_ns) == (10_000, 62_000)
    assert (second.duration_ns, second.overlap_pct) == (30_000, None)


def test_work_without_a_launch_is_in_no_step(tmp_path):
    builder = Builder().step(1, 0, 100).kernel(GEMM, 0, 10, launch=0).kernel(ALL_REDUCE, 20, 30)
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert (analysis.ranks[0].comm_ns, analysis.ranks[0].steps[0].comm_ns) == (10_000, 0)
    assert "work_outside_steps" in codes(analysis)


def test_without_any_launch_the_start_decides(tmp_path):
    builder = Builder().step(4, 0, 50).step(5, 50, 100).step(6, 100, 130).kernel(ALL_REDUCE, 60, 70)
    found = [(step.step, step.comm_ns, step.duration_ns) for step in steps_of(builder, tmp_path)]
    assert found == [(4, 0, 50_000), (5, 10_000, 50_000), (6, 0, 30_000)]


@pytest.mark.parametrize(
    ("marker", "names", "numbers"),
    [
        ("^iter", ["iteration 7", "iteration 8"], [7, 8]),
        (r"batch (\d+) of", ["batch 3 of 10", "batch 4 of 10"], [3, 4]),
        ("train", ["train", "train"], [0, 1]),
    ],
)
def test_step_marker(tmp_path, marker, names, numbers):
    builder = Builder().step(1, 0, 100).range(names[0], 0, 50).range(names[1], 50, 100)
    builder.kernel(ALL_REDUCE, 60, 70, launch=55)
    steps = steps_of(builder, tmp_path, step_marker=marker)
    assert [(step.step, step.comm_ns) for step in steps] == [(numbers[0], 0), (numbers[1], 10_000)]


def test_a_marker_that_matches_nothing_names_the_ranges_there_are(tmp_path):
    path = simple().range("train_step", -20, 0).write(tmp_path / "t.json")
    (warning,) = overlaptrace.analyze(path, step_marker="iteration").warnings
    assert warning.code == "no_steps_matched"
    assert "train_step" in warning.message


def test_overall_overlap_is_a_ratio_of_sums(tmp_path):
    simple(0, 2, hidden=100).write(tmp_path / "a.json")
    Builder(1, 2).step(1, 0, 1).kernel(ALL_REDUCE, 0, 300, launch=0).write(tmp_path / "b.json")
    summary = overlaptrace.analyze(tmp_path).summary
    assert (summary.overlap_pct, summary.worst_rank, summary.worst_rank_overlap_pct) == (25, 1, 0)
    assert summary.step_exposed_ns == 150_000


def test_one_device_hides_nothing_of_another(tmp_path):
    builder = Builder().kernel(GEMM, 0, 100, device=0).kernel(ALL_REDUCE, 0, 100, device=1)
    ranks = overlaptrace.analyze(builder.write(tmp_path / "t.json")).ranks
    assert [(each.device, each.exposed_ns, each.overlap_pct) for each in ranks] == [
        (0, 0, None),
        (1, 100_000, 0),
    ]


@pytest.mark.parametrize(
    ("name", "collective", "expected"),
    [
        (ALL_REDUCE, "allreduce", 6000),
        (ALL_GATHER, "_allgather_base", 3000),
        (REDUCE_SCATTER, "_reduce_scatter_base", 3000),
    ],
)
def test_traffic_is_bytes_over_the_link(tmp_path, name, collective, expected):
    builder = Builder().kernel(name, 0, 10, args=message(collective, 4000, ranks=4))
    assert steps_of(builder, tmp_path)[0].comm_bytes == expected
    assert steps_of(builder.kernel(name, 20, 30), tmp_path)[0].comm_bytes is None


def test_a_loaded_trace_gives_the_same_results_as_its_files(tmp_path):
    for rank in range(2):
        simple(rank, 2, hidden=10 * rank).write(tmp_path / f"{rank}.json")
    trace = overlaptrace.load(tmp_path)
    assert overlaptrace.analyze(trace) == overlaptrace.analyze(tmp_path)
    loaded, read = (msgspec.json.encode(overlaptrace.explain(each)) for each in (trace, tmp_path))
    # A loaded trace has no path to put in a finding's command.
    assert loaded == read.replace(f"predict {tmp_path}".encode(), b"predict PATH")


def test_pandas_form_keeps_nanoseconds_beside_nulls(tmp_path):
    builder = simple().kernel(GEMM, 300, 400)
    builder.metadata["baseTimeNanoseconds"] = 1_790_000_000_000_000_001
    frame = overlaptrace.load(builder.write(tmp_path / "t.json")).to_pandas()
    assert frame["launch_ns"].isna().sum() == 1
    assert frame["launch_ns"].min() == 1_790_000_000_999_990_001


def test_results_as_frames(tmp_path):
    for rank in range(2):
        simple(rank, 2, hidden=10 * rank).write(tmp_path / f"{rank}.json")
    analysis, explanation = overlaptrace.analyze(tmp_path), overlaptrace.explain(tmp_path)
    assert analysis.to_polars().select("rank", "overlap_pct").rows() == [(0, 0), (1, 10)]
    steps = analysis.to_pandas("steps")
    assert steps[["rank", "step", "exposed_ns"]].values.tolist() == [
        [0, 1, 100_000],
        [1, 1, 90_000],
    ]
    assert analysis.to_polars("operations")["collective"].to_list() == ["all_reduce"] * 2
    assert explanation.to_pandas()["exposed_ns"].tolist() == [100_000, 90_000]
    # Columns keep their types without a row, and without a value.
    assert explanation.to_polars("overlap_cost").schema["slowdown_pct"] == pl.Float64
    assert analysis.to_polars().schema["comm_bytes"] == pl.Int64
    with pytest.raises(ValueError, match="Did you mean 'steps'"):
        analysis.to_polars("step")


def test_communication_whose_launches_are_missing_is_not_a_reassuring_zero(tmp_path):
    builder = Builder().step(1, 0, 100).kernel(GEMM, 0, 10, launch=0).kernel(ALL_REDUCE, 20, 30)
    assert overlaptrace.analyze(builder.write(tmp_path / "t.json")).summary.step_exposed_ns is None
    base = simple().write(tmp_path / "base.json")
    candidate = simple().kernel(ALL_GATHER, 200, 900).write(tmp_path / "candidate.json")
    with pytest.raises(overlaptrace.InputError, match="no recorded launch"):
        overlaptrace.gate(base, candidate)


def test_an_empty_step_and_a_stray_copy_do_not_dilute_the_typical_step(tmp_path):
    builder = (
        simple().step(2, 0, 1).kernel("Memcpy HtoD", 0, 1, cat="gpu_memcpy", device=1, launch=-1)
    )
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert [[step.step for step in entry.steps] for entry in analysis.ranks] == [[1, 2]]
    assert (analysis.summary.step_exposed_ns, codes(analysis)) == (60_000, {"empty_steps"})


def test_a_label_for_each_step_does_not_square_the_result(tmp_path):
    builder = Builder()
    for step in range(400):
        builder.step(step, 10 * step, 10 * step + 9).range(
            f"batch {step}", 10 * step, 10 * step + 9
        )
        builder.kernel(ALL_REDUCE, 10 * step, 10 * step + 5, launch=10 * step)
    (rank,) = overlaptrace.analyze(builder.write(tmp_path / "t.json")).ranks
    assert len(rank.operations) == 65
    assert sum(operation.exposed_ns for operation in rank.operations) == 400 * 5000


def test_a_collective_in_every_fourth_step_counts_for_the_typical_step(tmp_path):
    builder = Builder()
    for step in range(9):
        start = 1000 * step
        builder.step(step, start, start + 1000).kernel(ALL_GATHER, start, start + 10, launch=start)
        if step % 4 == 0:
            builder.kernel(ALL_REDUCE, start + 100, start + 500, launch=start + 1)
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert analysis.summary.step_exposed_ns == 10_000 + 400_000 / 4
    assert codes(analysis) == {"uneven_steps"}


@pytest.mark.parametrize(("lost", "spoilt"), [(3, False), (30, True)])
def test_a_trace_that_lost_many_kernels_is_marked(tmp_path, lost, spoilt):
    builder = simple()
    for start in range(200, 300):
        builder.kernel(GEMM, start, start + 1, launch=-1)
        del builder.events[len(builder.events) - (start < 200 + lost) :]
    found = codes(overlaptrace.analyze(builder.write(tmp_path / "t.json")))
    assert found == {"launches_without_kernels", *["kernels_missing"] * spoilt}


def test_a_collective_without_a_duration_is_reported(tmp_path):
    path = simple().kernel(ALL_REDUCE, 300, 300, launch=-1).write(tmp_path / "t.json")
    assert codes(overlaptrace.analyze(path)) == {"dropped_communication"}
