"""Collectives between real ranks: their values, their ranges and the emulated link."""

import json
import time
from unittest import mock

import pytest
import torch

from reference_workloads.runtime import (
    Occupancy,
    Runtime,
    Traffic,
    collectives,
    label,
    random_delays,
)
from reference_workloads.runtime.link import Link
from tests.workloads.ranks import RankError, profiler, run_on_ranks


def rows_of(rank, rows, device="cpu"):
    return (100 * rank + torch.arange(rows * 3, device=device)).reshape(rows, 3).float()


def every_collective(device, link_rate):
    with random_delays(1), Runtime(device, link_rate) as runtime:
        side = runtime.stream("side", high_priority=True)
        comm = runtime.communicator(side)
        pairs = runtime.communicator(
            runtime.main, [[rank, rank + 1] for rank in range(0, runtime.world_size, 2)]
        )
        rank, size = comm.rank, comm.size
        mine = rows_of(rank, size, device)
        # Rank r sends j rows to rank j, so rank 0 gets nothing.
        uneven = rows_of(rank, sum(range(size)), device)
        sizes = runtime.main.compute("sizes", lambda: (list(range(size)), [rank] * size))
        summed, ring, fp8 = mine.clone(), torch.empty_like(mine), mine.to(torch.float8_e5m2)
        wide = torch.zeros(1, 6, device=device)
        side.wait_stream(runtime.main)
        handles = {
            "gather": comm.all_gather(mine),
            "fp8": comm.all_gather(fp8),
            "scatter": comm.reduce_scatter(mine, wide[:, ::2]),
            "reduce": comm.all_reduce(summed),
            "even": comm.all_to_all(mine),
            "uneven": comm.all_to_all(uneven, sizes.part(0), sizes.part(1)),
            "ring": comm.send_recv(mine, (rank + 1) % size, ring, (rank - 1) % size),
            "pair": pairs.all_gather(mine),
        }
        if pairs.rank == 0:
            pairs.send(mine, 1)
        else:
            handles["recv"] = pairs.recv(torch.empty_like(mine), 0)
        runtime.join()
        return {name: handle.result().float().cpu() for name, handle in handles.items()}


@pytest.mark.slow
@pytest.mark.parametrize("link_rate", [None, 1e6])
@pytest.mark.parametrize("ranks", [2, 4])
def test_values(device, ranks, link_rate):
    inputs = [rows_of(rank, ranks) for rank in range(ranks)]
    for rank, got in enumerate(run_on_ranks(every_collective, ranks, link_rate, device=device)):
        start, first = sum(range(rank)), rank - rank % 2
        expected = {
            "gather": torch.cat(inputs),
            "fp8": torch.cat(inputs).to(torch.float8_e5m2).float(),
            "scatter": sum(inputs)[rank : rank + 1],
            "reduce": sum(inputs),
            "even": torch.stack([tensor[rank] for tensor in inputs]),
            "uneven": torch.cat([rows_of(peer, 6)[start : start + rank] for peer in range(ranks)]),
            "ring": inputs[rank - 1],
            "pair": torch.cat(inputs[first : first + 2]),
        }
        if rank % 2:
            expected["recv"] = inputs[first]
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def scatter_in_bfloat16(device):
    with Runtime(device) as runtime:
        value = [256.0, 1.0, 1.0, -256.0][runtime.rank]
        full = torch.full((4,), value, dtype=torch.bfloat16)
        return runtime.communicator(runtime.main).reduce_scatter(full).result().item()


@pytest.mark.slow
def test_reduce_scatter_adds_in_rank_order():
    # In bfloat16 256 + 1 is 256, so the ones vanish. Starting from rank 1, 2 or 3 keeps some.
    assert run_on_ranks(scatter_in_bfloat16, 4) == [0.0] * 4


def traced(device, folder):
    path = folder / f"{torch.distributed.get_rank()}.json"
    with Runtime(device, 1e9) as runtime:
        side = runtime.stream("side")
        comm = runtime.communicator(side, [[0, 2], [1, 3]])
        tensor = torch.ones(4, 8)
        with profiler() as profile:
            with label("my label"):
                made = runtime.main.compute(
                    "gemm", torch.mm, tensor, torch.ones(8, 8), occupancy=Occupancy(grid=6, sms=3)
                )
            side.wait_stream(runtime.main)
            comm.all_gather(made)
            comm.reduce_scatter(made)
            comm.transfer("broadcast", lambda: None, traffic=lambda: Traffic(7, 0, 0))
            runtime.join()
        profile.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    return sorted((e for e in events if e.get("cat") == "user_annotation"), key=lambda e: e["ts"])


@pytest.mark.slow
def test_ranges(tmp_path):
    groups = []
    for events in run_on_ranks(traced, 4, tmp_path):
        names = [event["name"] for event in events]
        launches = [event for event in events if event["name"].startswith("stream:launch")]
        first = int(launches[0]["name"].removeprefix("stream:launch id="))
        assert [e["name"] for e in launches] == [f"stream:launch id={first + i}" for i in range(5)]
        assert names[0] == "my label"
        group = next(word for name in names for word in name.split() if word.startswith("group="))
        groups.append(group)
        assert {name for name in names if name.startswith(("comm:", "compute:", "stream:w"))} == {
            f"compute:gemm id={first} stream=compute grid=6 sms=3",
            f"stream:wait id={first + 1} stream=side on={first}",
            f"comm:all_gather id={first + 2} stream=side bytes=256 {group} group_size=2 seq=0",
            f"comm:reduce_scatter id={first + 3} stream=side bytes=128 {group} group_size=2 seq=1",
            f"comm:broadcast id={first + 4} stream=side bytes=7 {group} group_size=2 seq=2",
        }
        assert "gloo:all_reduce" not in names
        assert len({e["tid"] for e in events if not e["name"].startswith("gloo:")}) == 3
    assert groups[0] == groups[2] != groups[1] == groups[3]


def with_a_late_peer(device, operation):
    """What the link must carry, if rank 0 arrives at 10 s, rank 1 at 20, and it is now 30."""
    with Runtime(device, 40_000) as runtime:
        comm, tensor = runtime.communicator(runtime.main), torch.ones(1000)
        clock = mock.Mock(monotonic=iter([10 + 10 * runtime.rank, 30]).__next__)
        with (
            mock.patch.object(collectives, "time", clock),
            mock.patch.object(Link, "carry") as carry,
        ):
            if operation == "all_gather":
                comm.all_gather(tensor)
            elif runtime.rank == 0:
                comm.send(tensor, 1)
            else:
                comm.recv(tensor, 0)
            runtime.join()
        return carry.call_args.args


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "carried"),
    [("all_gather", [(4000, 4000, 20)] * 2), ("send", [(4000, 0, 20), (0, 4000, 20)])],
)
def test_wire_time_counts_from_the_last_arrival(operation, carried):
    assert run_on_ranks(with_a_late_peer, 2, operation) == carried


def fail_while_in_a_collective(device):
    with Runtime(device) as runtime:
        comm = runtime.communicator(runtime.stream("side"))
        if runtime.rank == 0:
            comm.all_reduce(torch.ones(1))
            runtime.main.compute("sleep", time.sleep, 0.05)
            runtime.main.compute("divide", lambda: 1 / 0)
            comm.stream.synchronize()
        else:
            time.sleep(600)


@pytest.mark.slow
def test_an_error_reaches_a_host_that_waits_for_a_stuck_collective():
    with pytest.raises(RankError, match=r"(?s)rank 0.*ZeroDivisionError.*compute:divide"):
        run_on_ranks(fail_while_in_a_collective, 2)
