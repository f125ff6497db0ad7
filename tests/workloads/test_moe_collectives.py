"""The peer-buffer reduce-scatter and all-reduce, on real ranks."""

import functools
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reference_workloads.moe_reduce_scatter import peer_memory
from reference_workloads.moe_reduce_scatter.collectives import PeerCollectives
from reference_workloads.runtime import Runtime
from tests.workloads.ranks import run_on_ranks

linux_only = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def open_sums(runtime, **options):
    communicator = runtime.communicator(runtime.main)
    return runtime.keep(PeerCollectives(communicator, runtime.device, **options))


def check_sums(sums, device, shape, dtype, seed=0):
    """Enqueue all three back to back, then compare them with a sum in rank order."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    generator = torch.Generator().manual_seed(seed)
    parts = torch.randn(3, ranks, *shape, generator=generator).to(device, dtype)
    got = [
        sums.all_reduce(parts[0, rank]),
        sums.reduce_scatter(parts[1, rank]),
        sums.reduce_scatter(parts[2, rank], split_last_dim=True),
    ]
    whole, rows, columns = (functools.reduce(torch.add, part) for part in parts)
    assert torch.equal(got[0].result(), whole)
    assert torch.equal(got[1].result(), rows.tensor_split(ranks)[rank])
    assert torch.equal(got[2].result(), columns.tensor_split(ranks, -1)[rank])


def sums_of_many_shapes(device):
    with Runtime(device) as runtime:
        # The last shape fits the buffer exactly in bfloat16, and is too large in float32.
        sums = open_sums(runtime, buffer_bytes=2048)
        # Ranks that share a GPU have no peer access to each other.
        has_buffers = device.type == "cpu" or sums._memory is not None
        for shape in [(0, 4), (8,), (4, 12), (4, 3, 8), (32, 32)]:
            for dtype in (torch.bfloat16, torch.float32):
                with mock.patch.object(
                    dist, "all_to_all_single", wraps=dist.all_to_all_single
                ) as spy:
                    check_sums(sums, device, shape, dtype)
                fits = 0 < torch.Size(shape).numel() * dtype.itemsize <= 2048
                assert spy.call_count == (0 if fits and has_buffers else 3)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("ranks", [2, 4])
def test_sums_are_in_rank_order_through_buffers_and_through_the_fallback(device, ranks):
    run_on_ranks(sums_of_many_shapes, ranks, device=device)


def bytes_read_from_peers(device, collective):
    """Count what one call really takes out of other ranks' buffers."""

    class Reads(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view:
                for tensor in tree_leaves(args):
                    if torch.is_tensor(tensor) and tensor.untyped_storage().data_ptr() in remote:
                        self.total += tensor.nbytes
            return operation(*args, **kwargs or {})

    with Runtime(device) as runtime:
        sums = open_sums(runtime)
        remote = [buffer.data_ptr() for buffer in sums._memory.buffers]
        del remote[runtime.rank]
        reads = Reads()
        runtime.main.compute("enter", reads.__enter__)
        getattr(sums, collective)(torch.ones(8, 8))
        runtime.main.compute("exit", reads.__exit__, None, None, None)
    return reads.total


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(("ranks", "remote_bytes"), [(2, 128), (4, 192)])
def test_a_reduce_scatter_reads_half_of_what_an_all_reduce_does(ranks, remote_bytes):
    assert set(run_on_ranks(bytes_read_from_peers, ranks, "reduce_scatter")) == {remote_bytes}
    assert set(run_on_ranks(bytes_read_from_peers, ranks, "all_reduce")) == {2 * remote_bytes}


def sums_with_a_slow_reader(device):
    barrier = peer_memory.SharedMemory.barrier

    def dawdle(memory):
        barrier(memory)
        if dist.get_rank() == 1:
            time.sleep(0.01)

    with Runtime(device) as runtime, mock.patch.object(peer_memory.SharedMemory, "barrier", dawdle):
        sums = open_sums(runtime)
        for seed in range(3):
            check_sums(sums, device, (8, 8), torch.float32, seed)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_fast_rank_neither_reads_early_nor_overwrites_what_a_slow_one_needs(ranks):
    run_on_ranks(sums_with_a_slow_reader, ranks)


def sums_on_two_nodes(device):
    hostname = mock.patch("socket.gethostname", return_value=f"node{dist.get_rank() // 2}")
    with Runtime(device) as runtime:
        with hostname, pytest.warns(UserWarning, match="several nodes"):
            sums = open_sums(runtime)
        check_sums(sums, device, (8, 8), torch.bfloat16)


@pytest.mark.slow
def test_several_nodes_fall_back_with_a_warning():
    run_on_ranks(sums_on_two_nodes, 4)


def sums_when_one_rank_cannot_map(device):
    refusal = PermissionError("refused") if dist.get_rank() == 1 else None
    mapping = mock.patch("mmap.mmap", side_effect=refusal, wraps=peer_memory.mmap.mmap)
    with Runtime(device) as runtime:
        with mapping, pytest.warns(UserWarning, match="rank 1 cannot open"):
            sums = open_sums(runtime)
        check_sums(sums, device, (8, 8), torch.float32)


@pytest.mark.slow
@linux_only
def test_all_ranks_fall_back_when_one_cannot_map_the_buffers():
    run_on_ranks(sums_when_one_rank_cannot_map, 2)


def barrier_without_rank_two(device):
    memory = peer_memory.open_peer_memory(64, device, dist.group.WORLD, timeout_s=0.05)
    for rank in (0, 1, 3):
        if rank == dist.get_rank():
            absent = {0: "1, 2, 3", 1: "2, 3", 3: "2"}[rank]
            with pytest.raises(TimeoutError, match=f"for rank {absent}, which"):
                memory.barrier()
        dist.barrier()
    memory.close()


@pytest.mark.slow
@linux_only
def test_a_barrier_times_out_and_names_who_is_missing():
    run_on_ranks(barrier_without_rank_two, 4)


def files_behind_the_buffers(device):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split(maxsplit=5)[5] for line in lines if "peer-buffer" in line]

    before = len(mapped()), len(list(Path("/proc/self/fd").iterdir()))
    memory = peer_memory.open_peer_memory(4096, device, dist.group.WORLD, timeout_s=1)
    names = mapped()
    memory.close()
    assert (len(mapped()), len(list(Path("/proc/self/fd").iterdir()))) == before
    return names


@pytest.mark.slow
@linux_only
def test_the_buffers_have_no_name_that_a_killed_rank_could_leave_behind():
    for names in run_on_ranks(files_behind_the_buffers, 2):
        assert names == ["/memfd:peer-buffer (deleted)"] * 2


def uneven_split(device):
    with pytest.raises(ValueError, match=r"cannot split 3 .* over 2"), Runtime(device) as runtime:
        open_sums(runtime).reduce_scatter(torch.ones(4, 3), split_last_dim=True).result()


@pytest.mark.slow
def test_a_dimension_that_does_not_divide_is_refused():
    run_on_ranks(uneven_split, 2)
