"""The calls, synchronisations, groups and processes that are read from an Nsight export."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.parsers.identity import Group
from tests.parsers.test_nsight import NO_ID, Export, read
from tests.traces import ALL_GATHER, GEMM, SEND_RECV

TARGETS = ("correlation", "kind", "stream", "on_stream", "on_correlation")


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path / "job.sqlite")


def targets(process):
    return sorted(process.syncs.select(TARGETS).rows())


def test_every_call_with_a_kind_is_kept_on_one_clock(export):
    export.database.execute("CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs)")
    export.add("TARGET_INFO_SESSION_START_TIME", 1000)
    export.kernel(GEMM, 20, 30, 1).range("open", 0, None).range("closed", 0, 5)
    export.call("cudaStreamIsCapturing_v10000", 3)
    export.call("cudaMalloc_v3020", 5, thread=101)
    (process,) = export.sync("cudaStreamSynchronize_v3020", 7, 3, stream=7).read()
    assert process.calls.select("name", "thread", "start_ns", "end_ns", "correlation").rows() == [
        ("cudaLaunchKernel_v7000", 100, 1001, 1002, 1),
        ("cudaMalloc_v3020", 101, 1005, 1006, 3),
        ("cudaStreamSynchronize_v3020", 100, 1007, 1008, 4),
    ]
    assert process.syncs.select("start_ns", "end_ns").rows() == [(1007, 1008)]
    assert process.work.select("start_ns", "end_ns").rows() == [(1020, 1030)]
    assert process.ranges.select("start_ns", "end_ns", "unfinished").rows() == [
        (1000, 1031, True),
        (1000, 1005, False),
    ]


def test_a_wait_refers_to_the_latest_record_of_its_event_in_its_process(export):
    export.kernel(GEMM, 20, 30, 1).kernel(GEMM, 20, 30, 1, pid=200, device=1)
    export.record(2, 7, event=5).record(3, 9, event=5).record(4, 11, event=6)
    export.sync("cudaStreamWaitEvent", 5, 2, stream=13, event=5).record(6, 15, event=5)
    export.sync("cudaEventSynchronize", 7, 1, event=6)
    export.sync("cudaStreamWaitEvent", 8, 2, stream=13, event=5, pid=200)
    first, second = export.read()
    assert [row for row in targets(first) if row[1] != "record"] == [
        (5, "wait", 13, 9, 3),
        (7, "event_sync", None, 11, 4),
    ]
    assert first.syncs.filter(kind="record")["stream"].to_list() == [7, 9, 11, 15]
    assert targets(second) == [(2, "wait", 13, None, None)]
    assert second.syncs["device"].to_list() == [1]


@pytest.mark.parametrize(
    ("call", "sync_type", "target", "kind"),
    [
        ("cudaEventQuery_v3020", 1, {"event": 3}, "other"),
        ("cudaStreamQuery_v3020", 3, {"stream": 7}, "other"),
        ("cudaStreamSynchronize_v3020", 2, {"stream": 7}, "stream_sync"),
        ("cuCtxSynchronize", 1, {}, "device_sync"),
        ("cudaDeviceSynchronize_v3020", 4, {}, "device_sync"),
    ],
)
def test_a_query_or_a_wrong_type_code_does_not_mislead(export, call, sync_type, target, kind):
    (process,) = export.kernel(GEMM, 5, 9, 1).sync(call, 2, sync_type, **target).read()
    assert targets(process) == [(2, kind, target.get("stream"), None, None)]


def test_a_process_with_two_gpus_waits_on_the_streams_own(export):
    export.kernel(GEMM, 5, 9, 1).kernel(GEMM, 5, 9, 2, device=3, stream=21)
    for stream in (7, 21, 99):
        export.sync("cudaStreamSynchronize", 3, 3, stream=stream)
    assert export.read()[0].syncs["device"].to_list() == [0, 3, None]


def test_calls_and_syncs_outside_the_marked_window_are_left_out(export):
    export.range("overlaptrace:capture", 100, 200).record(10, 7, event=1)
    export.kernel(GEMM, 150, 160, 110).sync("cudaStreamWaitEvent", 120, 2, stream=9, event=1)
    (process,) = export.record(130, 9, event=2).sync("cudaDeviceSynchronize", 250, 4).read()
    assert process.calls["correlation"].to_list() == [2, 3, 4]
    assert targets(process) == [(3, "wait", 9, 7, 1), (4, "record", 9, None, None)]
    assert process.ranges["name"].to_list() == ["overlaptrace:capture"]


@pytest.mark.parametrize("work", ["kernel", "compute:mm", "ProfilerStep#1"])
def test_launchers_and_data_loaders_are_left_out(export, work):
    export.range("torchrun", 0, 99, pid=50).range("decode", 0, 9, pid=300)
    export.call("cudaHostAlloc_v3020", 1, pid=300)
    export.range("stream:launch id=1", 1, 2)
    if work == "kernel":
        export.add("CUPTI_ACTIVITY_KIND_MEMCPY", 0, 5, 0, 9, 1, 300 << 24, 64, 1)
        export.kernel(GEMM, 5, 9, 1)
    else:
        export.range(work, 5, 9)
    (process,) = export.read()
    assert process.identity.pid == 100
    assert "stream:launch id=1" in process.ranges["name"]


def operate(export, rank, name, communicator, start, peer=None):
    payload = {"NCCL communicator ID": communicator, "Message size [bytes]": 100}
    payload |= {} if peer is None else {"Peer rank": peer}
    export.range(name, start, start + 5, payload, pid=100 + rank)
    kernel = ALL_GATHER if peer is None else SEND_RECV
    export.kernel(kernel, start + 6, start + 9, start + 1, pid=100 + rank, device=rank)


def mark(export, rank, world_size):
    export.range(
        f"overlaptrace:capture rank={rank} world_size={world_size}", 0, 999, pid=100 + rank
    )


def set_up(export, rank, communicator, own_rank, size):
    payload = {"NCCL communicator ID": communicator, "No. of ranks": size, "Rank": own_rank}
    export.range("ncclCommInitRankConfig", 0, 1, payload, pid=100 + rank)


def test_set_up_ranges_give_members_and_peers_in_the_communicators_own_order(export):
    for rank in range(4):
        set_up(export, rank, 1, rank, 4)
        set_up(export, rank, 10 + rank % 2, 1 - rank // 2, 2)
        operate(export, rank, "ncclSend" if rank < 2 else "ncclRecv", 10 + rank % 2, 10, rank // 2)
    processes = export.read()
    assert processes[1].identity.groups == (
        Group(name="1", size=4, ranks=(0, 1, 2, 3)),
        Group(name="11", size=2, ranks=(3, 1)),
    )
    assert [process.work["peer"].item() for process in processes] == [2, 3, 0, 1]


def test_one_ranks_file_shows_the_members_of_the_world_and_of_no_subgroup(export):
    mark(export, 2, 4)
    for communicator, own_rank, size in ((1, 2, 4), (2, 1, 2)):
        set_up(export, 2, communicator, own_rank, size)
        operate(export, 2, "ncclSend", communicator, 10 * communicator, peer=0)
    (process,) = export.read()
    assert [group.ranks for group in process.identity.groups] == [(0, 1, 2, 3), None]
    assert process.work.select("group_size", "peer").rows() == [(4, 0), (2, None)]


@pytest.mark.parametrize(
    ("world_size", "group", "size"),
    [(4, Group(name="11", size=2, ranks=(1, 3)), 200), (8, Group(name="11"), None)],
)
def test_users_are_counted_only_if_the_whole_job_is_there(export, world_size, group, size):
    for rank in range(4):
        mark(export, rank, world_size)
        operate(export, rank, "ncclAllGather", 10 + rank % 2, 10)
    process = export.read()[3]
    assert process.identity.groups == (group,)
    assert process.work["bytes"].item() == size


@pytest.mark.parametrize(
    ("transfers", "peers"),
    [
        ({1: [5], 3: [2]}, {1: [3], 3: [1]}),
        ({0: [1], 2: [0, 2], 3: [1]}, {0: [2], 2: [0, 3], 3: [2]}),
        ({0: [2], 2: [1, 3], 3: [2]}, {0: [None], 2: [None, None], 3: [None]}),
    ],
    ids=["a pair", "every member", "an idle member"],
)
def test_peers_without_set_up_ranges(export, transfers, peers):
    for rank in range(4):
        mark(export, rank, 4)
        for order, peer in enumerate(transfers.get(rank, ())):
            operate(export, rank, "ncclSend", 7, 10 + 10 * order, peer)
    found = {process.identity.rank: process for process in export.read()}
    assert {rank: found[rank].work["peer"].to_list() for rank in peers} == peers
    assert found[3].identity.groups == (Group(name="7"),)


@pytest.mark.parametrize(
    ("name", "kinds", "with_source"),
    [
        (
            "ddp_2_ranks",
            {"record": 2064, "other": 1600, "wait": 1380, "stream_sync": 256, "device_sync": 6},
            1366,
        ),
        (
            "ddp_h100_before",
            {"wait": 678, "other": 422, "event_sync": 97, "stream_sync": 31, "device_sync": 1},
            0,
        ),
    ],
)
def test_real_exports_keep_every_synchronisation(real_traces, name, kinds, with_source):
    """The counts are those of each row's call name, by a join in SQL."""
    syncs = [process.syncs for process in read(real_traces / f"nsight/{name}.sqlite")]
    assert Counter(kind for table in syncs for kind in table["kind"]) == kinds
    assert sum(table.filter(kind="wait")["on_stream"].count() for table in syncs) == with_source


def test_a_real_export_that_lists_each_call_twice(real_traces):
    (process,) = read(real_traces / "nsight/schema_2022.sqlite")
    assert process.calls["name"].str.contains("LaunchKernel").sum() == 5


@pytest.mark.slow
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1, 2**31, NO_ID - 1]))))
def test_any_order_of_records_and_waits(tmp_path, calls):
    (tmp_path / "job.sqlite").unlink(missing_ok=True)
    export = Export(tmp_path / "job.sqlite").kernel(GEMM, 5, 9, 1)
    latest, expected = {}, []
    for correlation, (is_record, event) in enumerate(calls, 2):
        if is_record:
            export.record(correlation, 7, event)
            latest[event] = correlation
        else:
            export.sync("cudaStreamWaitEvent", correlation, 2, stream=9, event=event)
            expected.append(latest.get(event))
    assert export.read()[0].syncs.filter(kind="wait")["on_correlation"].to_list() == expected
