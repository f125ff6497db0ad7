import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from tests.traces import (
    ADD,
    ALL_GATHER,
    ALL_REDUCE,
    GEMM,
    LAYOUTS,
    SEND_RECV,
    Builder,
    codes,
    message,
    rows_of,
)


@pytest.mark.slow
@given(
    st.integers(1, 7_900_000_000_000_000) | st.integers(17 * 10**17, 18 * 10**17),
    st.integers(0, 10**9),
)
def test_times_are_exact_to_the_nanosecond(tmp_path, start_ns, length_ns):
    def written(ns):
        return f"{ns // 1000}.{ns % 1000:03}"

    event = f'"cat": "kernel", "name": "k", "ts": {written(start_ns)}, "dur": {written(length_ns)}'
    path = tmp_path / "t.json"
    path.write_text(
        f'{{"traceEvents": [{{"ph": "X", {event}}}], "baseTimeNanoseconds": 1000000007}}'
    )
    times = overlaptrace.load(path).intervals.select("start_ns", "end_ns").row(0)
    assert times == (1000000007 + start_ns, 1000000007 + start_ns + length_ns)


def test_label_is_the_innermost_range_that_a_user_wrote(tmp_path):
    builder = Builder().step(1, 0, 100).range("backward", 0, 90).range("layer 3", 10, 20)
    builder.range("nccl:all_reduce", 12, 14).range("compute:gemm", 15, 17).range(
        "loader", 0, 99, 77
    )
    for index, (launch, thread) in enumerate(
        [(13, None), (16, None), (30, None), (40, 51), (95, 51)]
    ):
        builder.kernel(GEMM, 200 + 10 * index, 205 + 10 * index, launch=launch, thread=thread)
    labels = rows_of(builder, tmp_path)["label"].to_list()
    assert labels == ["layer 3", "layer 3", "backward", "backward", None]


def test_work_launched_in_a_comm_range_is_communication(tmp_path):
    builder = Builder().range("comm:all_to_all bytes=4096 group=ep group_size=8 seq=5", 0, 10)
    builder.kernel(ADD, 20, 22, launch=1).kernel("my_exchange", 22, 50, launch=2)
    rows = rows_of(builder.kernel(ADD, 50, 60, launch=11), tmp_path)
    assert rows.select("kind", "collective", "bytes", "group", "group_size", "seq").rows() == [
        ("comm", "all_to_all", 0, "ep", 8, 5),
        ("comm", "all_to_all", 4096, "ep", 8, 5),
        ("compute", None, None, None, None, None),
    ]


def test_collective_and_size_come_from_arguments_then_range_then_name(tmp_path):
    shapes = {"Input Dims": [[10, 3]], "Input type": ["float"]}
    builder = Builder().range("nccl:all_to_all", 0, 5, args=shapes)
    builder.kernel(SEND_RECV, 10, 20, launch=1).kernel(SEND_RECV, 20, 30, launch=9)
    builder.kernel(
        ALL_GATHER, 30, 40, args=message("allgather_into_tensor_coalesced", 800, 4, Seq="7")
    )
    assert rows_of(builder, tmp_path).select("collective", "bytes", "seq").rows() == [
        ("all_to_all", 120, None),
        ("send_recv", None, None),
        ("all_gather", 800, 7),
    ]


def test_a_device_copy_is_communication_only_beside_a_userbuffers_signal(tmp_path):
    copy = "Memcpy DtoD (Device -> Device)"
    builder = Builder().kernel(copy, 0, 10, cat="gpu_memcpy").kernel(GEMM, 10, 20)
    builder.kernel(copy, 20, 30, cat="gpu_memcpy", stream=9)
    builder.kernel("kuserbuffers_pushsend(int*, int*)", 30, 31, stream=9)
    kinds = rows_of(builder, tmp_path).select("kind", "role").rows()
    assert kinds == [("copy", None), ("compute", None), ("comm", "transfer"), ("comm", "wait")]


def test_gloo_spans_are_ignored_beside_device_work(tmp_path):
    builder = Builder(backend="gloo").range("gloo:barrier", 0, 50, 61).op("aten::mm", 0, 5)
    assert rows_of(builder.kernel(GEMM, 0, 10), tmp_path)["name"].to_list() == [GEMM]


def test_a_cpu_run_on_a_machine_with_gpus(tmp_path):
    builder = Builder(backend="gloo").op("aten::mm", 0, 100).range("gloo:all_reduce", 60, 160, 61)
    builder.metadata["deviceProperties"] = [{"id": 0, "name": "Idle GPU"}]
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert (analysis.summary.hidden_ns, analysis.source.device) == (40_000, "cpu")


def test_what_gloo_does_inside_a_comm_range_is_part_of_it(tmp_path):
    builder = Builder(backend="gloo").range("comm:all_gather bytes=8", 0, 100, 60)
    builder.op("aten::cat", 1, 5, 60).range("gloo:all_gather", 10, 90, 61).op(
        "aten::copy_", 70, 80, 61
    )
    assert rows_of(builder, tmp_path).select("name", "stream").rows() == [("comm:all_gather", 60)]


def test_a_gloo_collective_takes_step_and_label_from_where_it_was_posted(tmp_path):
    builder = Builder(backend="gloo").step(1, 0, 50).step(2, 50, 100).range("sync", 40, 45)
    builder.op("c10d::allreduce_", 41, 42).range("gloo:all_reduce", 55, 80, 61)
    assert rows_of(builder, tmp_path).select("step", "label").rows() == [(1, "sync")]


def test_launches_without_kernels_are_reported(tmp_path):
    builder = Builder().kernel(ALL_REDUCE, 50, 60, launch=0)
    builder.event("cuda_runtime", "cudaEventQuery", 1, 2, args={"correlation": 98})
    assert not overlaptrace.analyze(builder.write(tmp_path / "t.json")).warnings
    for call, code in [
        ("cudaLaunchKernel", "launches_without_kernels"),
        ("cudaGraphLaunch", "opaque_graphs"),
    ]:
        builder.event("cuda_runtime", call, 1, 2, args={"correlation": 99})
        assert code in codes(overlaptrace.analyze(builder.write(tmp_path / "t.json")))


def test_the_rule_that_a_warning_suggests_works(tmp_path, monkeypatch):
    builder = Builder(0, 8).kernel(GEMM, 0, 100).kernel(GEMM, 100, 900)
    path = builder.kernel("void acme::ring_push<2>(int)", 60, 160, stream=9).write(
        tmp_path / "t.json"
    )
    (warning,) = (w for w in overlaptrace.analyze(path).warnings if w.code == "no_communication")
    (tmp_path / "overlaptrace.toml").write_text(warning.message.partition("overlaptrace.toml: ")[2])
    monkeypatch.chdir(tmp_path)
    assert overlaptrace.load(path).intervals.filter(pl.col("kind") == "comm")["stream"].item() == 9


def test_an_empty_event_list_is_refused(tmp_path):
    with pytest.raises(overlaptrace.InputError, match="no kernels"):
        overlaptrace.analyze(Builder(None).write(tmp_path / "t.json"))


def test_an_op_that_blocks_on_a_functional_collective_hides_nothing(tmp_path):
    builder = Builder(backend="gloo").range("gloo:all_reduce", 0, 90, 61).op("aten::sum", 5, 100)
    builder.op("_c10d_functional::wait_tensor", 6, 91)
    summary = overlaptrace.analyze(builder.write(tmp_path / "t.json")).summary
    assert (summary.hidden_ns, summary.compute_ns) == (1000, 10_000)


def test_merged_processes_are_refused(tmp_path):
    builder = Builder().kernel(GEMM, 0, 9, launch=0)
    builder.events += Builder(pid=51).kernel(ALL_REDUCE, 0, 9, launch=0).events
    with pytest.raises(overlaptrace.InputError, match="2 processes"):
        overlaptrace.analyze(builder.write(tmp_path / "t.json"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("label", ['{"name": "fwd", "id": 3}', '{"id": 3}'])
def test_a_label_that_is_json_and_was_not_escaped(tmp_path, layout, label):
    text = Builder().kernel(ALL_REDUCE, 5, 9, launch=1).range("@", 0, 2).text(layout)
    (tmp_path / "t.json").write_text(text.replace("@", label))
    assert overlaptrace.load(tmp_path / "t.json").intervals["label"].item() == label


def two_collectives():
    builder = Builder(1, 2).step(1, -20, 0).kernel(GEMM, 0, 100, launch=-10)
    builder.kernel(ALL_REDUCE, 60, 160, launch=-5, args=message("allreduce", 800))
    return builder.kernel(ALL_REDUCE, 200, 210, launch=-4, args=message("allreduce", 400))


def figures(builder, tmp_path):
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    (rank,) = analysis.ranks
    (step,) = rank.steps
    return rank.rank, step.step, step.comm_ns, step.hidden_ns, step.comm_bytes, codes(analysis)


CLEAN = (1, 1, 110_000, 40_000, 1200, {"missing_ranks"})


@pytest.mark.parametrize("changed", [slice(None), slice(-1, None), slice(0, None, 2)])
def test_whole_numbers_may_be_written_with_a_point(tmp_path, changed):
    builder = two_collectives()
    for event in builder.events[changed]:
        for fields in (event, event["args"]):
            fields |= {key: float(value) for key, value in fields.items() if type(value) is int}
    assert figures(builder, tmp_path) == CLEAN


@pytest.mark.parametrize("changed", [slice(None), slice(0, None, 2)])
@pytest.mark.parametrize("spelling", [str.upper, str.title, " {} ".format, "{}\xa0".format])
def test_a_category_in_another_case_or_with_spaces(tmp_path, changed, spelling):
    builder = two_collectives()
    for event in builder.events[changed]:
        event["cat"] = spelling(event["cat"])
    assert figures(builder, tmp_path) == CLEAN


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ('{"traceEvents": [@],}', {"damaged_metadata"}),
        ('{"traceEvents": [@]\n,\n}\n', {"damaged_metadata"}),
        ('{"traceEvents": [@], "traceName": "t",}', {"damaged_metadata"}),
        ('{"traceEvents": [@,]}', {"repaired_events"}),
        ("[@,\n]", {"repaired_events"}),
        ('{"traceEvents": [@],', {"cut_off"}),
    ],
)
def test_a_comma_after_the_last_item_is_not_taken_for_a_cut(tmp_path, form, expected):
    path = tmp_path / "rank0.json"
    path.write_text(form.replace("@", ", ".join(map(json.dumps, two_collectives().events))))
    analysis = overlaptrace.analyze(path)
    assert (analysis.summary.comm_ns, codes(analysis)) == (110_000, expected)
