"""The stand-in process group on a CPU: its values, its times and order, and its refusals."""

import ctypes
import os
import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from overlaptrace.links.forms import parse_link
from overlaptrace.profiling.emulation import plan_emulation
from overlaptrace.profiling.in_job.emulation import cpu
from tests.emulation import calls, ranks
from tests.emulation.ranks import plan_at, run_emulated

pytestmark = pytest.mark.slow

PLAN = plan_at(1e9, calls.RANKS, calls.RANK)
MIB = 1 << 20


@pytest.mark.parametrize("check", calls.CHECKS)
def test_values(check):
    run_emulated(check, PLAN)


def _pauses(device):
    mesh = init_device_mesh("cpu", (8, 8), mesh_dim_names=("dp", "tp"))
    tensor, shard = torch.ones(3 * MIB), torch.ones(3 * MIB // 8)
    with mock.patch.object(cpu.CpuCommunicator, "_transfer") as transfer:
        dist.all_reduce(tensor)
        dist.all_gather_single(tensor, shard, mesh.get_group("dp"))
        dist.reduce_scatter_single(shard, tensor, group=mesh.get_group("tp"))
        dist.send(tensor, 10)
        dist.recv(tensor, 17)
        dist.all_reduce(tensor, group=dist.new_group([9]))
    return [call.args[1] for call in transfer.call_args_list]


@pytest.mark.parametrize("in_a_node", ["h100+ib400", "7GB/s"])
def test_a_call_takes_the_time_of_its_own_group_and_axis(in_a_node):
    plan = plan_emulation(64, 9, ["h100+ib400", f"tp={in_a_node}"])
    link, size = parse_link("h100+ib400"), 12 * MIB
    assert run_emulated(_pauses, plan) == pytest.approx(
        [
            link.time_ns("all_reduce", size, range(64)),
            link.time_ns("all_gather", size, range(1, 64, 8)),
            parse_link(in_a_node).time_ns("reduce_scatter", size, range(8, 16)),
            link.time_ns("send", size, range(9, 11)),
            link.time_ns("recv", size, range(9, 18, 8)),
        ],
        rel=0.005,
    )


def _order(device):
    """The first call's sleep lasts until another group's call has ended."""
    released, slept = threading.Event(), []

    def sleep(seconds):
        size = round((seconds - ranks.LATENCY_NS / 1e9) * 1e9 / 1.5 / 4 / MIB)
        if size == 1:
            released.wait()
        slept.append(size)

    other = dist.new_group()
    with mock.patch.object(cpu.time, "sleep", sleep):
        works = [dist.all_reduce(torch.ones(size * MIB), async_op=True) for size in (1, 2)]
        dist.all_reduce(torch.ones(3 * MIB), group=other)
        were_over = [work.is_completed() for work in works]
        released.set()
        dist.all_reduce(torch.ones(4 * MIB))
    return were_over, [work.is_completed() for work in works], slept


def test_a_communicator_keeps_its_order_and_holds_up_neither_the_host_nor_another():
    assert run_emulated(_order, PLAN) == ([False, False], [True, True], [3, 1, 2, 4])


def _handover(device):
    """Whether the link has taken each call on return: when idle, when busy, and in a callback."""
    in_flight, in_callback, released = (threading.Event() for _ in range(3))
    communicator = cpu.CpuCommunicator()
    call = mock.Mock(fills=[], result=[], range_name="call", time_ns=0)

    def sleep(_):
        in_flight.wait()

    def callback(_):
        in_callback.set()
        released.wait()

    with mock.patch.object(cpu.time, "sleep", sleep):
        with mock.patch.object(cpu, "_LONGEST_HANDOVER_S", None):
            works = [communicator.issue(call, blocking=False)]
            taken = [works[0].taken.is_set()]
            works.append(communicator.issue(call, blocking=False))
            taken.append(works[1].taken.is_set())
        works[1].get_future().add_done_callback(callback)
        in_flight.set()
        in_callback.wait()
        last = communicator.issue(call, blocking=False)
        taken.append(last.taken.is_set())
        released.set()
        last.wait()
    return taken


def test_an_idle_link_takes_a_call_before_the_host_goes_on():
    assert run_emulated(_handover, PLAN) == [True, False, False]


def _identity(device):
    halves = dist.split_group(split_ranks=[[0, 2], [1, 3]], group_desc="half")
    return (
        (dist.get_rank(), dist.get_world_size(), dist.get_backend()),
        (dist.get_process_group_ranks(halves), halves.rank(), halves.group_desc),
        dist.new_group([0, 2]) == dist.GroupMember.NON_GROUP_MEMBER,
    )


def test_groups_are_what_the_script_asked_for():
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    assert run_emulated(_identity, PLAN) == ((1, 4, backend), ([1, 3], 0, "half"), True)


def _notes(device):
    dist.all_reduce(torch.ones(1), group=dist.new_group(range(11)))
    dist.broadcast_object_list([None], src=1)
    for _ in range(2):
        dist.recv(torch.ones(1), 1)
    return ranks.notes, ranks.emulator().problem()


def test_what_is_only_approximate_is_said_once():
    notes, problem = run_emulated(_notes, plan_emulation(32, 0, ["h100+ib400", "pp=1GB/s"]))
    assert len(notes) == 3
    assert "A group of 11 ranks on 2 nodes is timed as one of" in notes[0]
    assert "kept its own" in notes[1]
    assert "bubble" in notes[2]
    assert problem.startswith("--link pp=...: no process group is described as that axis")


def _deep_ep(folder):
    (folder / "deep_ep.py").write_text("class Buffer:\n    pass\n")
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        import deep_ep
    assert isinstance(deep_ep.Buffer, type)
    deep_ep.Buffer()


def _symmetric_memory(folder):
    import torch.distributed._symmetric_memory as symmetric

    symmetric.rendezvous(torch.ones(4), dist.group.WORLD)


def _another_size(folder):
    dist.destroy_process_group()
    dist.init_process_group("gloo", rank=1, world_size=2)


REFUSED = {
    "DeepEP": _deep_ep,
    "symmetric memory": _symmetric_memory,
    "NCCL called outside torch.": lambda _: ctypes.CDLL(None).ncclCommInitRank(),
    "NCCL called outside torch, with": lambda _: dist.group.WORLD._get_backend("cuda")._comm_ptr(),
    "a TCPStore that waits": lambda _: dist.TCPStore("127.0.0.1", 0, 4, is_master=True),
    "a ProcessGroupGloo": lambda _: dist.ProcessGroupGloo(dist.HashStore(), 1, 4),
    "the rank that would set": lambda _: dist.distributed_c10d._get_default_store().get("port"),
    "a receive from any source": lambda _: dist.recv(torch.ones(1)),
    "a sparse reduction": lambda _: dist.all_reduce(torch.ones(2).to_sparse()),
    "an object from recv_object_list": lambda _: dist.recv_object_list([None] * 3, src=0),
    "a process that joins with world_size 2": _another_size,
}


def _refused(device, name, folder):
    REFUSED[name](folder)


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_a_peer_is_refused_by_name(name, tmp_path):
    with pytest.raises(RuntimeError, match=f"--emulate cannot stand for {name}"):
        run_emulated(_refused, PLAN, name, tmp_path)


def _wrong_size(device):
    assert "NCCL-called-outside-torch" in os.environ["NCCL_NET"]
    dist.all_gather_single(torch.empty(8), torch.ones(2))


def test_a_buffer_that_is_wrong_for_this_many_ranks_is_an_error():
    run_emulated(_wrong_size, PLAN)
    with pytest.raises(ValueError, match="needs a buffer of 8 times the shard's 2 elements"):
        run_emulated(_wrong_size, replace(plan_at(1e9, 8), rank=1))
