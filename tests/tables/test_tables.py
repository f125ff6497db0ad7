"""The tables keep what the trace says of hosts, groups and peers, and lose no communication."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.tables.rows.classifier import category_of
from tests.traces import (
    ADAM,
    ADD,
    ALL_GATHER,
    ALL_REDUCE,
    GEMM,
    HOST,
    NORM,
    SEND_RECV,
    START,
    Builder,
    cli,
    codes,
    message,
    rows_of,
    simple,
)

COPY = "Memcpy DtoD (Device -> Device)"


def load(builder, tmp_path):
    return overlaptrace.load(builder.write(tmp_path / "t.json"))


def in_microseconds(table, *columns):
    return table.with_columns(pl.col("^.*_ns$") // 1000 - START).select(columns).rows()


def test_calls_with_their_targets(tmp_path):
    builder = Builder().kernel(GEMM, 10, 20, launch=1, thread=51)
    builder.op("aten::item", 7, 30).op("aten::_local_scalar_dense", 8, 29)
    source = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 11}
    wait = "Stream Wait Event"
    for correlation, name, start, end, noted, target in [
        (11, "cudaEventRecord", 2, 3, None, {}),
        (12, "cudaStreamWaitEvent", 3, 4, wait, {"stream": 20, **source}),
        (13, "cudaStreamWaitEvent", 4, 5, wait, {"stream": 21, "wait_on_stream": -1}),
        (14, "cudaEventQuery", 5, 6, None, {}),
        (15, "cudaStreamSynchronize", 9, 21, "Stream Sync", {"stream": 7}),
        (16, "cudaDeviceSynchronize", 31, 32, "Context Sync", {"stream": 2**32 - 1}),
    ]:
        builder.event("cuda_runtime", name, start, end, args={"correlation": correlation})
        if noted:
            builder.event(
                "cuda_sync", noted, start, end, pid=0, args={"correlation": correlation, **target}
            )
    trace = load(builder, tmp_path)
    columns = ("kind", "thread", "start_ns", "end_ns", "stream", "on_stream", "op")
    assert in_microseconds(trace.calls, *columns) == [
        ("launch", 51, 1, 1, 7, None, None),
        ("record", HOST, 2, 3, None, None, None),
        ("wait", HOST, 3, 4, 20, 7, None),
        ("wait", HOST, 4, 5, 21, None, None),
        ("stream_sync", HOST, 9, 21, 7, None, "aten::item"),
        ("device_sync", HOST, 31, 32, None, None, None),
    ]
    waits = in_microseconds(trace.waits, "stream", "launch_ns", "on_stream", "on_correlation")
    assert waits == [(20, 3, 7, 11), (21, 4, None, None)]
    assert trace.intervals["thread"].item() == 51


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 30), st.integers(1, 30)), unique=True))
def test_a_ranges_depth_counts_those_open_on_its_thread(tmp_path, ranges):
    builder = simple()
    for thread, start, length in ranges:
        builder.range("r", start, start + length, thread)
    table = load(builder, tmp_path).ranges.filter(name="r")
    assert set(in_microseconds(table, "thread", "start_ns", "depth")) == {
        (
            thread,
            start,
            sum(t == thread and (s, -n) < (start, -length) and s + n > start for t, s, n in ranges),
        )
        for thread, start, length in ranges
    }


@pytest.mark.slow
def test_groups_come_from_the_header_and_from_collectives(tmp_path):
    builder = Builder(1, 64)
    builder.metadata["distributedInfo"]["pg_config"] = [
        {"pg_name": "0", "pg_desc": "default_pg", "pg_size": 64, "ranks": []},
        {"pg_name": "3", "pg_desc": "mesh_tp", "pg_size": 2, "ranks": [0, 1]},
    ]
    for at, (name, size, ranks) in enumerate(
        [("5", 2, "[1, 33]"), ("6", 32, "[1, 3, 5, ..., 63]")]
    ):
        named = {"Process Group Name": name, "Process Group Ranks": ranks, "Dst Rank": 33}
        builder.kernel(SEND_RECV, at, at + 1, args=message("send", 8, size, **named))
    trace = load(builder, tmp_path)
    assert sorted(trace.groups.drop("launch", "axis").rows()) == [
        (1, "0", "default_pg", 64, list(range(64))),
        (1, "3", "mesh_tp", 2, [0, 1]),
        (1, "5", None, 2, [1, 33]),
        (1, "6", None, 32, None),
    ]
    assert trace.intervals["peer"].to_list() == [33, 33]
    assert cli("export", tmp_path / "t.json", "-o", tmp_path / "out", "--format", "csv").stdout
    assert "3,mesh_tp,2,0 1" in (tmp_path / "out" / "groups.csv").read_text()


def test_a_kernel_without_arguments_takes_those_of_its_op(tmp_path):
    described = message("recv", 800, 4, Seq=9, **{"Src Rank": 2})
    builder = Builder().event("cpu_op", "record_param_comms", 0, 5, args=described)
    builder.kernel(SEND_RECV, 10, 20, launch=1).kernel(SEND_RECV, 20, 30, launch=6)
    assert rows_of(builder, tmp_path).select("collective", "bytes", "seq", "peer").rows() == [
        ("recv", 800, 9, 2),
        ("send_recv", None, None, None),
    ]


def test_a_cpu_keeps_tasks_launches_and_the_hosts_waits(tmp_path):
    builder = (
        Builder(backend="gloo").range("stream:launch id=1", 0, 1).range("stream:launch id=2", 1, 2)
    )
    builder.range("compute:mlp id=1", 5, 30, 60).op("aten::mm", 10, 20, 60)
    builder.range("comm:send peer=3 id=2", 6, 40, 61).range("stream:sync on=2", 3, 41)
    trace = load(builder, tmp_path)
    assert in_microseconds(trace.tasks, "name", "stream", "start_ns", "end_ns") == [
        ("mlp", 60, 5, 30)
    ]
    assert in_microseconds(
        trace.calls, "kind", "end_ns", "stream", "on_stream", "on_correlation"
    ) == [
        ("launch", 1, 60, None, None),
        ("launch", 2, 61, None, None),
        ("event_sync", 41, None, 61, 2),
    ]
    assert trace.intervals.select("category", "peer", "label").rows() == [
        ("gemm", None, None),
        (None, 3, None),
    ]


@pytest.mark.parametrize(
    ("name", "category"),
    [
        (GEMM, "gemm"),
        (ADD, "elementwise"),
        (NORM, "norm"),
        (ADAM, "optimizer"),
        ("void fast_hadamard_transform_kernel<Traits>(HadamardParamsBase)", "other"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_32x3_nt_align4>(P)", "gemm"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<M>>(P)", "attention"),
        ("sm90_xmma_wgrad_implicit_gemm_bf16_nhwckrsc_nhwc", "convolution"),
        ("void at::native::multi_tensor_apply_kernel<Meta<2>, CopyFunctor<float>>(int)", "layout"),
        ("triton_poi_fused_addmm_relu_3", "elementwise"),
        ("triton_red_fused_native_layer_norm_0", "norm"),
        ("aten::bmm", "gemm"),
        ("aten::_scaled_mm", "gemm"),
        ("aten::_foreach_add_", "optimizer"),
    ],
)
def test_categories(name, category):
    assert category_of(name) == category


def test_a_collective_inside_another_kernel_of_its_stream_is_kept(tmp_path):
    builder = Builder().kernel(GEMM, 0, 100).kernel(ALL_REDUCE, 20, 50, stream=7)
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert (analysis.summary.comm_ns, analysis.summary.hidden_ns) == (30_000, 30_000)
    assert codes(analysis) == {"merged_streams"}


@pytest.mark.parametrize(
    ("groups", "beside", "kinds"),
    [
        (None, None, ["comm", "comm", "copy"]),
        (None, "ncclSymkDevKernel_AllGather_LL(int)", ["copy", "copy", "copy", "comm"]),
        (None, "nccl_wait_for_signal_kernel(int)", ["comm", "comm", "copy", "comm"]),
        (1, None, ["copy", "copy", "copy"]),
    ],
    ids=["copy engine", "packing", "signalled", "one rank"],
)
def test_a_copy_that_carries_an_nccl_call(tmp_path, groups, beside, kinds):
    builder = Builder().range("nccl:_all_gather_base", 0, 5)
    builder.metadata["distributedInfo"]["pg_count"] = groups
    for start, launch in [(10, 1), (20, 2), (30, 6)]:
        builder.kernel(COPY, start, start + 5, launch=launch, cat="gpu_memcpy")
    if beside:
        builder.kernel(beside, 40, 50, launch=3)
    rows = rows_of(builder, tmp_path)
    assert rows["kind"].to_list() == kinds
    assert set(rows.filter(kind="comm")["collective"]) <= {"all_gather"}


@pytest.mark.parametrize(
    ("name", "collective", "role"),
    [
        ("oneccl_allgatherv_large_ipc<float, 2>", "all_gather", "transfer"),
        (
            "void (anonymous namespace)::multimem_one_shot_reduce_kernel<float, 16>(int)",
            "all_reduce",
            "transfer",
        ),
        ("c10d::nccl_extension::nccl_wait_for_signal_kernel(void**, int)", "barrier", "wait"),
    ],
)
def test_newer_communication_kernels(tmp_path, name, collective, role):
    rows = rows_of(Builder().kernel(name, 0, 5), tmp_path)
    assert rows.select("kind", "collective", "role").row(0) == ("comm", collective, role)


def test_stream_ids_past_63_bits_stay_apart(tmp_path):
    builder = Builder().kernel(GEMM, 0, 100, stream=2**64 - 4096)
    builder.kernel(ALL_GATHER, 60, 160, stream=2**64 - 8192).kernel(ADD, 150, 170, stream=7)
    analysis = overlaptrace.analyze(builder.write(tmp_path / "t.json"))
    assert (analysis.summary.hidden_ns, analysis.warnings) == (50_000, [])


@pytest.mark.slow
def test_one_warning_of_each_kind_is_printed_and_json_keeps_all(tmp_path):
    for rank in range(6):
        builder = simple(rank, 6)
        for _ in range(rank + 1):
            builder.event("kernel", GEMM, 5, 1)
        builder.write(tmp_path / f"{rank}.json")
    (line,) = cli("analyze", tmp_path).stderr.splitlines()
    assert "0.json: dropped 1 event" in line
    assert "5 more files" in line
    assert [w.files for w in overlaptrace.analyze(tmp_path).warnings] == [
        (f"{n}.json",) for n in range(6)
    ]


def test_gloo_calls_take_group_and_peer_from_what_record_wrote(tmp_path):
    builder = Builder(backend="gloo")
    for at, op, fields in [
        (-20, "allreduce_", "group=2 group_size=4"),
        (0, "allreduce_", "group=1 group_size=2"),
        (10, "allreduce_", "group=1 group_size=2"),
        (20, "allreduce_", "group=2 group_size=4"),
        (200, "send", "group=3 group_size=2 peer=5"),
    ]:
        builder.op(f"c10d::{op}", at, at + 5).range(f"overlaptrace:call {fields}", at + 1, at + 4)
    # The second call of group 1 starts only after that of group 2.
    builder.range("gloo:all_reduce", 3, 50, 61).range("gloo:all_reduce", 50, 70, 61)
    builder.range("gloo:all_reduce", -17, -6, 62).range("gloo:all_reduce", 23, 40, 62)
    builder.range("gloo:send", 202, 230)
    rows = in_microseconds(rows_of(builder, tmp_path), "start_ns", "launch_ns", "group", "peer")
    assert rows == [
        (-17, -20, "2", None),
        (3, 0, "1", None),
        (23, 20, "2", None),
        (50, 10, "1", None),
        (202, 202, "3", 5),
    ]
