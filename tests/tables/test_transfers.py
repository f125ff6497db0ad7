"""Transfers that a trace does not show as one kernel, and the bytes that cross a link."""

import pytest

import overlaptrace
from tests.traces import SEND_RECV, START, Builder, calls_of, message, rows_of

DEVICE_COPY, PEER_COPY = "Memcpy DtoD (Device -> Device)", "Memcpy PtoP (Device -> Device)"


def gathers_by_copy_engine(copies, described=True):
    """Two all-gathers of 4,000 bytes on four ranks. NCCL signals with 4-byte copies."""
    builder = Builder(0, 4).step(1, 0, 200)
    for start in (10, 110):
        if described:
            args = message("_allgather_base", 4000, 4)
            builder.event("cpu_op", "record_param_comms", start - 1, start + 21, args=args)
        builder.range("nccl:_all_gather_base", start, start + 20)
        for at, (name, size) in enumerate([(DEVICE_COPY, 4), *copies, (DEVICE_COPY, 4)], start + 1):
            builder.kernel(
                name, at + 30, at + 31, stream=20, launch=at, cat="gpu_memcpy", args={"bytes": size}
            )
    return builder


@pytest.mark.parametrize("copies", [[(PEER_COPY, 1000)] * 3, [(DEVICE_COPY, 1000)]])
def test_the_copies_of_one_collective_are_one_call_with_its_size(tmp_path, copies):
    path = gathers_by_copy_engine(copies).write(tmp_path / "t.json")
    calls = calls_of(overlaptrace.load(path)).calls
    span = 1000 * (len(copies) + 2)
    assert calls["collective", "bytes", "comm_ns"].rows() == [("all_gather", 4000, span)] * 2
    assert overlaptrace.analyze(path).ranks[0].comm_bytes == 2 * 3000


def test_the_sizes_of_its_copies_do_not_pass_for_a_collectives_size(tmp_path):
    path = gathers_by_copy_engine([(PEER_COPY, 1000)] * 3, False).write(tmp_path / "t.json")
    assert calls_of(overlaptrace.load(path)).calls["bytes"].to_list() == [None, None]


@pytest.mark.parametrize("collective", ["gather", "scatter"])
def test_the_root_of_a_gather_or_scatter_keeps_its_own_share(tmp_path, collective):
    builder = Builder(0, 4).kernel(SEND_RECV, 0, 10, args=message(collective, 4000, 4))
    assert overlaptrace.analyze(builder.write(tmp_path / "t.json")).ranks[0].comm_bytes == 3000


def test_a_gloo_send_that_is_awaited_late_takes_no_time_from_other_work(tmp_path):
    builder = Builder(backend="gloo").range("gloo:send", 0, 100).range("gloo:recv", 40, 70)
    builder.op("aten::mm", 5, 20).op("aten::mm", 25, 35).op("aten::mm", 75, 90)
    rows = rows_of(builder, tmp_path).filter(kind="comm")["collective", "start_ns", "end_ns"]
    found = [(kind, start // 1000 - START, end // 1000 - START) for kind, start, end in rows.rows()]
    assert found == [("send", 0, 5), ("recv", 40, 70), ("send", 90, 100)]
