"""Every collective of the runtime gives the exact values, on a side stream with random stalls."""

import torch

from reference_workloads.runtime import Runtime, random_delays
from tests.workloads.ranks import run_on_ranks

_COLUMNS = 1024


def test_two_ranks_get_exact_values(device, nccl_failure):
    assert nccl_failure is None, nccl_failure
    assert run_on_ranks(wrong_collectives, 2, device=device) == [[], []]


def wrong_collectives(device):
    """On two ranks: the names of those whose result is not the expected one."""
    with random_delays(1), Runtime(device) as runtime:
        side = runtime.stream("side", high_priority=True)
        ranks = runtime.communicator(side)
        rank, peer = ranks.rank, 1 - ranks.rank
        own = _rows_of(rank).to(device)
        summed, fp8 = own.clone(), own.to(torch.float8_e4m3fn)
        swapped, received = torch.empty_like(own), torch.empty_like(own)
        side.wait_stream(runtime.main)

        both = [_rows_of(0), _rows_of(1)]
        total, whole = both[0] + both[1], torch.cat(both)
        pairs = {
            "all_gather": (ranks.all_gather(own), whole),
            "all_gather of FP8": (ranks.all_gather(fp8), whole.to(torch.float8_e4m3fn).float()),
            "reduce_scatter": (ranks.reduce_scatter(own), total[rank : rank + 1]),
            "all_reduce": (ranks.all_reduce(summed), total),
            "all_to_all": (ranks.all_to_all(own), whole[rank::2]),
            # Rank 1 gets everything, and rank 0 nothing.
            "uneven all_to_all": (ranks.all_to_all(own, [0, 2], [2 * rank] * 2), whole[: 4 * rank]),
            "send_recv": (ranks.send_recv(own, peer, swapped, peer), both[peer]),
        }
        if rank == 0:
            pairs["recv"] = (ranks.recv(received, peer), both[peer])
        else:
            ranks.send(own, peer)
        runtime.join()
    return [
        name
        for name, (handle, expected) in pairs.items()
        if not torch.equal(handle.result().float().cpu(), expected)
    ]


def _rows_of(rank):
    return (torch.arange(2 * _COLUMNS) % 97 + 100 * rank).view(2, _COLUMNS).float()
