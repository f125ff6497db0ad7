"""The step budget, compute by kernel, and idle time by host range."""

from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from tests.regression.jobs import Iteration, build
from tests.traces import ADD, ALL_REDUCE, GEMM, Builder

COPY = "Memcpy HtoD"
US = 1000
stretches = st.tuples(st.integers(0, 80), st.integers(1, 20))


def analyze(builder, tmp_path):
    return overlaptrace.analyze(builder.write(tmp_path / "t.json"))


def idle_us(analysis):
    return {each.range: each.time_ns / US for each in analysis.idle}


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from([GEMM, ALL_REDUCE, COPY]), stretches), min_size=1, max_size=8
    ),
    st.lists(stretches, max_size=4, unique_by=lambda stretch: stretch[0]),
)
def test_the_budget_matches_a_count_of_microseconds(tmp_path, rows, ranges):
    builder, running = Builder().step(1, 0, 101), {GEMM: set(), ALL_REDUCE: set(), COPY: set()}
    for stream, (name, (start, length)) in enumerate(rows, 1):
        kind = "gpu_memcpy" if name == COPY else "kernel"
        builder.kernel(name, start, start + length, stream=stream, launch=0, cat=kind)
        running[name] |= set(range(start, start + length))
    host = dict.fromkeys(range(101), "(no range)")
    for name, (start, length) in zip("abcd", sorted(ranges), strict=False):
        builder.range(name, start, start + length)
        host |= dict.fromkeys(range(start, start + length), name)
    analysis = analyze(builder, tmp_path)
    compute, comm, copies = running.values()
    idle = set(range(101)) - compute - comm - copies
    parts = range(101), compute, comm - compute, copies - comm - compute, idle
    assert msgspec.structs.astuple(analysis.summary.budget) == tuple(len(p) * US for p in parts)
    assert idle_us(analysis) == Counter(host[time] for time in idle)


def test_time_between_step_ranges_is_in_every_step(tmp_path):
    analysis = analyze(build([Iteration(gap=700)] * 3), tmp_path)
    assert msgspec.to_builtins(analysis.summary.budget) == {
        "step_ns": 5250 * US,
        "compute_ns": 4000 * US,
        "exposed_ns": 500 * US,
        "copy_ns": 0,
        "idle_ns": 750 * US,
    }
    assert idle_us(analysis) == {"(between steps)": 700, "load data": 50}
    assert (analysis.summary.step_time_ns, analysis.summary.typical.step_ns) == (5250e3, 5250e3)


def test_work_launched_between_step_ranges_is_not_idle_time(tmp_path):
    builder = Builder()
    for start in (0, 100, 200):
        builder.step(start // 100, start, start + 60).kernel(GEMM, start, start + 60, launch=start)
        builder.kernel(ADD, start + 70, start + 100, launch=start + 65)
    analysis = analyze(builder, tmp_path)
    budget = analysis.summary.budget
    assert (budget.step_ns, budget.compute_ns, budget.idle_ns) == (100 * US, 90 * US, 10 * US)


def test_the_time_between_two_captures_is_no_gap(tmp_path):
    for capture in range(2):
        builder = Builder(offset=capture * 10**7)
        for step in range(2):
            start = 100 * step
            builder.step(2 * capture + step, start, start + 100)
            builder.kernel(ALL_REDUCE, start, start + 50, launch=start)
        builder.write(tmp_path / f"host_1.{capture + 1}000000000000000000.pt.trace.json")
    summary = overlaptrace.analyze(tmp_path).summary
    assert (summary.steps, summary.budget.step_ns, summary.typical.step_ns) == (4, 100e3, 100e3)


def test_idle_time_goes_to_the_threads_that_drive_the_device(tmp_path):
    builder = Builder().step(1, 0, 100).kernel(GEMM, 60, 100, launch=55)
    builder.range("layer 1", 0, 20).range("layer 2", 20, 50).range("prefetch", 10, 60, thread=9)
    assert idle_us(analyze(builder, tmp_path)) == {"layer N": 50, "(no range)": 10}


def test_kernels_are_means_over_ranks_and_steps(tmp_path):
    for rank, times in enumerate([(4000, 5000), (6000, 9000)]):
        build([Iteration(compute=time) for time in times], rank, 2).write(tmp_path / f"{rank}.json")
    analysis = overlaptrace.analyze(tmp_path)
    assert analysis.to_polars("kernels").rows() == [(GEMM, "gemm", 6000 * US, 1, False)]
    assert analysis.kernels[0].step_time_ns == [[5000 * US, 7000 * US]]


def test_names_that_differ_in_each_step_do_not_square_the_result(tmp_path):
    builder = Builder()
    for step in range(500):
        start = 10 * step
        builder.step(step, start, start + 10).range(f"wait_x{step}", start + 5, start + 10)
        builder.kernel(f"triton_k{step}", start, start + 5, launch=start)
    analysis = analyze(builder, tmp_path)
    for table in (analysis.kernels, analysis.idle):
        assert len(table) == 41
        assert sum(each.time_ns for each in table) == pytest.approx(5 * US)
