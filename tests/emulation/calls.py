"""Every kind of call, with the values that it must give. These run as an emulated rank 1 of 4."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

RANKS, RANK = 4, 1
_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def reductions(device):
    def reduced(values, dtype, op=dist.ReduceOp.SUM):
        tensor = torch.tensor(values, dtype=dtype, device=device)
        dist.all_reduce(tensor, op, async_op=True).wait()
        return tensor.tolist()

    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int8):
        assert reduced([1, -3, 0], dtype) == [4, -12, 0]
    for op in (dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.MIN):
        assert reduced([1, -3], torch.float32, op) == [1, -3]
    assert reduced([2], torch.float32, dist._make_nccl_premul_sum(0.125)) == [1]
    assert reduced([True, False], torch.bool) == [True, False]
    assert reduced([30_000, -30_000], torch.float16) == [65504, -65504], "a sum stays finite"

    whole, own = torch.arange(8.0, device=device), torch.empty(2, device=device)
    _scatter(own, whole)
    assert own.tolist() == [8, 12]
    dist.reduce_scatter(own, list(whole.chunk(RANKS)), dist.ReduceOp.AVG)
    assert own.tolist() == [2, 3]
    for root, expected in ((0, [2, 3]), (RANK, [8, 12])):
        dist.reduce(own, root)
        assert own.tolist() == expected


def gathers(device):
    own, whole = torch.tensor([1.0, 2.0], device=device), torch.empty(8, device=device)
    _gather(whole, own)
    assert whole.tolist() == [1, 2] * RANKS
    whole.fill_(torch.nan)[2:4] = 7
    _gather(whole, whole[2:4])
    assert whole.tolist() == [7] * 8, "in place, the other ranks' parts are filled too"
    parts = list(torch.zeros(2, RANKS, device=device).t())  # Not contiguous.
    dist.all_gather(parts, own)
    assert [part.tolist() for part in parts] == [[1, 2]] * RANKS
    dist.gather(own * 2, parts, dst=RANK)
    assert [part.tolist() for part in parts] == [[2, 4]] * RANKS
    dist.gather(own, dst=0)


def a_sharded_router_uses_every_expert(device):
    """Each rank holds one expert's row, so plain copies would give all four the same score."""
    torch.manual_seed(0)
    row, router = torch.randn(1, 512, device=device), torch.empty(RANKS, 512, device=device)
    _gather(router, row)
    assert router[RANK].equal(row[0])
    assert_close(router.std(1), row.std(1).expand(RANKS), rtol=0.1, atol=0)
    chosen = (torch.randn(4000, 512, device=device) @ router.t()).argmax(1)
    assert chosen.bincount(minlength=RANKS).min() > 100


def all_to_all(device):
    counts, received = torch.tensor([1, 2, 0, 3], device=device), torch.empty(4, device=device)
    received = received.long()
    dist.all_to_all_single(received, counts)
    assert received.tolist() == [2] * RANKS
    experts = torch.tensor([0, 1, 1, 3, 3, 3], device=device)
    arrived = experts.new_empty(8)
    dist.all_to_all_single(arrived, experts, received.tolist(), counts.tolist())
    assert arrived.tolist() == [RANK] * 8, "only tokens for this rank's expert come"
    outputs = list(torch.empty(RANKS, 1, device=device))
    dist.all_to_all(outputs, list(torch.arange(4.0, device=device).view(RANKS, 1)))
    assert [each.item() for each in outputs] == [RANK] * RANKS


def from_a_peer(device):
    tensor = torch.tensor([0.5, torch.nan, 1e30, -2], device=device)
    dist.broadcast(tensor, 0)
    assert tensor.tolist() == [0.5, 0, 0, -2]
    dist.broadcast(torch.empty(0, device=device), 0)
    for receive in (lambda own: dist.scatter(own, src=0), lambda own: dist.recv(own, 0)):
        tensor = torch.full((300, 512), torch.nan, device=device)
        receive(tensor)
        assert 0.05 < tensor.std() < 0.2
        assert len(tensor.unique(dim=0)) == 300
    shape, other = torch.tensor([3, 5], device=device), torch.zeros(2, device=device).long()
    batch = [dist.P2POp(dist.isend, shape, 2), dist.P2POp(dist.irecv, other, 0)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert other.tolist() == [3, 5]


def coalesced(device):
    tensors = [torch.ones(3, device=device), torch.ones(5, device=device)]
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert [tensor.sum().item() for tensor in tensors] == [12, 20]
    wholes = [tensor.new_empty(RANKS * len(tensor)) for tensor in tensors]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, tensors, strict=True):
            _gather(whole, tensor)
    assert [whole.sum().item() for whole in wholes] == [48, 80]


def functional_and_compiled(device):
    pair, own = dist.new_group([RANK, 3]), torch.ones(2, device=device)
    assert functional.all_reduce(own, "sum", pair).tolist() == [2, 2]
    assert functional.broadcast(own, 0, pair).tolist() == [1, 1]
    assert functional.all_to_all_single(own, None, None, pair).tolist() == [1, 1]
    operators, name = torch.ops._c10d_functional, pair.group_name
    whole = operators.all_gather_into_tensor_out(own, 2, name, out=own.new_empty(4))
    assert operators.wait_tensor(whole).tolist() == [1] * 4
    assert operators.wait_tensor(operators.reduce_scatter_tensor(own, "sum", 2, name)).item() == 2

    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor, group=pair)
        return tensor

    assert doubled(own).tolist() == [4, 4]


def compiled_ddp(device):
    """DDP's own C++ makes calls from inside the compiled forward pass, in the second step."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        compiled(torch.ones(2, device=device)).backward()
    assert model.module.bias.grad.item() == 2


def objects_and_barriers(device):
    found = [None] * RANKS
    dist.all_gather_object(found, {"loss": 2})
    assert found == [{"loss": 2}] * RANKS
    dist.gather_object("own", found, dst=RANK)
    assert found == ["own"] * RANKS
    dist.scatter_object_list(found, list("abcd"), src=RANK)
    assert found[0] == "b"
    kept = [{"seed": 1}]
    dist.broadcast_object_list(kept, src=0)
    assert kept == [{"seed": 1}]
    dist.send_object_list(["shape"], dst=2)
    assert (dist.recv_object_list(kept, src=0), kept) == (0, ["shape"])
    dist.barrier()
    dist.monitored_barrier(dist.new_group(backend="gloo"))


def a_hook_that_waits_for_its_own_call(device):
    """As PowerSGD's does, on the thread that ends the call before."""

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    tensor = torch.ones(1 << 20, device=device)
    assert dist.all_reduce(tensor, async_op=True).get_future().then(again).wait()[0] == 16


CHECKS = [
    reductions,
    gathers,
    a_sharded_router_uses_every_expert,
    all_to_all,
    from_a_peer,
    coalesced,
    functional_and_compiled,
    compiled_ddp,
    objects_and_barriers,
    a_hook_that_waits_for_its_own_call,
]
