"""Steps that are found without a marker, and repetition that must not pass for steps."""

import pytest

import overlaptrace
from tests.traces import ADAM, ADD, ALL_REDUCE, GEMM, Builder, cli, codes


def work(builder, start, kernels=10):
    for at in range(start + 1, start + 1 + kernels):
        builder.kernel(GEMM, at + 1, at + 2, launch=at)
    return builder.kernel(ALL_REDUCE, start + 50, start + 60, launch=start + 40)


def found(builder, tmp_path, **options):
    trace = overlaptrace.load(builder.write(tmp_path / "t.json"), **options)
    steps = trace.intervals.filter(kind="comm").sort("start_ns")["step"].to_list()
    return trace.source.steps_from, steps


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("iter {}", [7, 8, 9]), ("train (batch={})", [0, 1, 2]), ("train_step", [0, 1, 2])],
)
def test_the_outermost_repeating_range_is_the_step(tmp_path, name, numbers):
    builder = (
        Builder()
        .range("main", -5, 400)
        .range("prefetch", 0, 150, 77)
        .range("prefetch", 150, 300, 77)
    )
    for position in range(3):
        start = 100 * position
        work(builder, start).range(name.format(7 + position), start, start + 90)
        builder.range("model", start + 1, start + 45)
    assert found(builder, tmp_path) == ("ranges", numbers)
    pattern = overlaptrace.analyze(tmp_path / "t.json").source.step_marker
    assert found(builder, tmp_path, step_marker=pattern) == ("marker", numbers)


def test_a_marker_wins_and_so_does_the_profiler(tmp_path):
    builder = Builder().range("first", 0, 199).range("second", 200, 399)
    for start in range(0, 400, 100):
        work(builder, start).range("iteration", start, start + 90)
    assert found(builder, tmp_path, step_marker="first|second") == ("marker", [0, 0, 1, 1])
    assert found(builder, tmp_path, step_marker="absent") == (None, [0, 0, 0, 0])
    assert found(builder.step(5, 0, 400), tmp_path) == ("profiler", [5, 5, 5, 5])


@pytest.mark.parametrize("name", ["layer {}", "TransformerBlock", "micro-batch {}"])
def test_parts_of_one_step_are_no_steps(tmp_path, name):
    builder = Builder()
    for position in range(4):
        work(builder, 100 * position).range(
            name.format(position), 100 * position, 100 * position + 90
        )
    assert found(builder, tmp_path) == (None, [0, 0, 0, 0])


def test_ranges_that_hold_only_some_launches_are_no_steps(tmp_path):
    builder = Builder()
    for start in range(0, 300, 100):
        work(builder, start).range("forward", start, start + 6).range(
            "backward", start + 6, start + 90
        )
    assert found(builder, tmp_path) == (None, [0, 0, 0])


@pytest.mark.parametrize("optimisers", [["AdamW"], ["Muon", "AdamW"], ["AdamW", "AdamW"]])
def test_an_iteration_ends_with_its_last_optimiser(tmp_path, optimisers):
    builder = Builder()
    for start in range(0, 300, 100):
        work(builder, start)
        for at, name in zip((start + 70, start + 80), optimisers, strict=False):
            builder.range(f"Optimizer.step#{name}.step", at, at + 5).kernel(
                ADD, at + 2, at + 3, launch=at + 1
            )
    assert found(builder, tmp_path) == ("optimizer", [0, 1, 2])
    assert overlaptrace.load(tmp_path / "t.json").intervals["step"].null_count() == 0


def test_optimiser_kernels_serve_without_ranges_and_set_up_is_no_step(tmp_path):
    builder = work(Builder(), -100, kernels=30)
    for start in range(0, 300, 100):
        work(builder, start).kernel(ADAM, start + 72, start + 73, launch=start + 70)
    assert found(builder, tmp_path) == ("optimizer", [None, None, 0, 1])


@pytest.mark.parametrize(("sizes", "steps"), [([3], [0, 1, 2]), ([2, 3, 3, 4], [0, 1, 2])])
def test_a_cycle_of_graph_launches_is_a_step(tmp_path, sizes, steps):
    builder = Builder()
    for position, size in enumerate(3 * sizes):
        start, launch = 100 * position, {"correlation": 1000 + position}
        builder.event("cuda_runtime", "cudaGraphLaunch", start, start + 1, args=launch)
        for node in range(size):
            name = ALL_REDUCE if (node, position % len(sizes)) == (0, 0) else GEMM
            builder.kernel(name, start + 10 + node, start + 11 + node, args=launch)
    assert found(builder, tmp_path) == ("graphs", steps)
    assert not codes(overlaptrace.analyze(tmp_path / "t.json"))


@pytest.mark.parametrize(
    ("name", "source", "steps"),
    [
        ("nsight/ddp_h100_before.sqlite", "ranges", 31),
        ("nsight/ddp_h100_small_buckets.sqlite", "ranges", 31),
        ("nsight/ddp_2_ranks.sqlite", None, 1),
        ("kineto/vllm_graph_no_comm.json.gz", "engine", 1),
    ],
)
def test_real_traces(real_traces, name, source, steps):
    analysis = overlaptrace.analyze(real_traces / name)
    assert (analysis.source.steps_from, analysis.summary.steps) == (source, steps)


def test_a_cpu_trace_with_no_steps_whose_ops_take_no_time_holds_no_work(tmp_path):
    builder = Builder(backend="gloo").op("aten::mm", 10, 10).op("aten::mm", 30, 30)
    path = builder.write(tmp_path / "trace.json")
    for result in (overlaptrace.analyze(path), overlaptrace.explain(path)):
        assert "no_work" in codes(result)
        assert (result.summary.compute_ns, result.summary.step_time_ns) == (0, 20_000)


@pytest.mark.slow
@pytest.mark.parametrize("beside_a_working_rank", [False, True])
def test_every_command_takes_a_rank_whose_steps_hold_no_work(tmp_path, beside_a_working_rank):
    folder = tmp_path / "job"
    folder.mkdir()
    Builder(0, 2, backend="gloo").step(1, 0, 100).write(folder / "rank0.json")
    if beside_a_working_rank:
        working = Builder(1, 2, backend="gloo", pid=7).step(1, 0, 100).op("aten::mm", 10, 50)
        working.range("gloo:all_reduce", 60, 90, thread=8).write(folder / "rank1.json")
    for result in (overlaptrace.analyze(folder), overlaptrace.explain(folder)):
        assert "no_work" in codes(result)
        assert result.summary.exposed_ns == 30_000 * beside_a_working_rank
    assert cli("report", folder, "-o", tmp_path / "report.html").returncode == 0
    assert "no work in them" in (tmp_path / "report.html").read_text()
    with pytest.raises(overlaptrace.InputError, match="no work in them"):
        overlaptrace.gate(folder, folder)
