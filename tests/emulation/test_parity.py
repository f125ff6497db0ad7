"""An emulated rank makes the calls of that rank of a real job over gloo, bytes and order too.

The real calls are taken from torch's operators, and the emulated ones from a trace.
"""

from contextlib import closing
from functools import partial

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, debug, parallel
from torch.utils._pytree import tree_leaves

import overlaptrace
from tests.emulation.ranks import plan_at, run_emulated
from tests.workloads.ranks import profiler, run_on_ranks

pytestmark = pytest.mark.slow

RANKS = 4
WIDTHS = (16, 36, 20, 64, 16)  # Unlike, so that no two calls can swap unseen.


def _model():
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, WIDTHS, WIDTHS[1:]))


def _training(model, clip=nn.utils.clip_grad_norm_):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        loss = model(torch.ones(8, WIDTHS[0])).square().mean()
        loss.backward()
        assert clip(model.parameters(), 1.0).isfinite()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())

    return step


def ddp():
    model = _model().append(nn.BatchNorm1d(WIDTHS[-1]))
    return _training(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.003))


def fsdp1():
    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    model = fsdp.FullyShardedDataParallel(
        _model(), auto_wrap_policy=policy, device_id=torch.device("cpu")
    )
    return _training(model, lambda _, norm: model.clip_grad_norm_(norm))


def fsdp2(**sizes):
    sizes = sizes or {"dp_shard": RANKS}
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for module in (*(model := _model()), model):
        fsdp.fully_shard(module, mesh=mesh)
    return _training(model)


def tp():
    styles = {
        "0": parallel.ColwiseParallel(),
        "1": parallel.RowwiseParallel(output_layouts=Shard(0)),
        "2": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "3": parallel.RowwiseParallel(),
    }
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",))
    return _training(parallel.parallelize_module(_model(), mesh, styles))


def one_f_one_b():
    rank = dist.get_rank()
    inputs, outputs = (torch.ones(2, WIDTHS[at], requires_grad=at > 0) for at in (rank, rank + 1))
    stage = pipelining.PipelineStage(
        _model()[rank], rank, RANKS, torch.device("cpu"), input_args=inputs, output_args=outputs
    )
    schedule = pipelining.Schedule1F1B(stage, 6, nn.functional.mse_loss)
    batch = torch.ones(12, WIDTHS[0])
    return partial(
        schedule.step, *[batch] * stage.is_first, target=batch if stage.is_last else None
    )


JOBS = {
    "DDP": (ddp, {"all_reduce", "broadcast"}),
    "FSDP1": (fsdp1, {"all_gather", "reduce_scatter", "all_reduce"}),
    "FSDP2": (fsdp2, {"all_gather", "reduce_scatter", "all_reduce"}),
    "HSDP": (
        partial(fsdp2, dp_replicate=2, dp_shard=2),
        {"all_gather", "reduce_scatter", "all_reduce"},
    ),
    "TP": (tp, {"all_gather", "reduce_scatter", "all_reduce"}),
    "1F1B": (one_f_one_b, {"send", "recv"}),
}
# Each operator's collective, and the argument that is its whole buffer.
_OPERATORS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), ("all_reduce", 0)),
    **dict.fromkeys(("_allgather_base_", "allgather_into_tensor_coalesced_"), ("all_gather", 0)),
    "allgather_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}


class _RealCalls(list):
    def __init__(self):
        self._library = torch.library.Library("c10d", "IMPL")
        for name in _OPERATORS:
            self._library.impl(name, partial(self._see, name), "BackendSelect", with_keyset=True)

    def _see(self, name, keys, *args):
        collective, at = _OPERATORS[name]
        group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        size = sum(each.nbytes for each in tree_leaves(args[at]))
        members = dist.get_process_group_ranks(group)
        self.append(
            (
                collective,
                size,
                members,
                members[args[2]] if collective in ("send", "recv") else None,
            )
        )
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        return getattr(torch.ops.c10d, name).default.redispatch(keys & below, *args)

    def close(self):
        self._library._destroy()


def _warm(name):
    step = JOBS[name][0]()
    for _ in range(2):  # DDP makes its buckets anew in the second.
        step()
    return step


def _real(device, name):
    step = _warm(name)
    with closing(_RealCalls()) as seen:
        step()
    return list(seen)


def _emulated(device, name, trace):
    debug._clear_sharding_prop_cache()  # It holds the meshes of this process as another rank.
    step = _warm(name)
    with profiler() as profile, torch.profiler.record_function("ProfilerStep#0"):
        step()
    profile.export_chrome_trace(str(trace))


@pytest.mark.parametrize("name", JOBS)
def test_the_same_calls(name, tmp_path):
    real = run_on_ranks(_real, RANKS, name)
    assert {call[0] for call in real[0]} == JOBS[name][1]
    for rank in (0, 2, 3):
        run_emulated(_emulated, plan_at(1e9, RANKS, rank), name, tmp_path / f"{rank}.json")
        trace = overlaptrace.load(tmp_path / f"{rank}.json")
        calls = trace.intervals.filter(kind="comm").sort("launch_ns")
        members = dict(trace.groups.select("name", "ranks").iter_rows())
        found = calls.select("collective", "bytes", pl.col("group").cast(pl.String), "peer")
        assert [(c, size, members[g], peer) for c, size, g, peer in found.rows()] == real[rank]
