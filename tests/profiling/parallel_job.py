"""A step with a call from every kind of issuer, each in its own process group. Two ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial


def group(description):
    return dist.new_group([0, 1], group_desc=description)


dist.init_process_group("gloo")
rank = dist.get_rank()
tp = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 4), process_group=group("ddp"))
sharded = fully_shard(nn.Linear(4, 4), mesh=DeviceMesh.from_group(group("fsdp"), "cpu"))
stage = PipelineStage(nn.Linear(4, 4), rank, 2, torch.device("cpu"), group=group("pipeline"))
schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
alone = dist.new_group([1], group_desc="alone")
optimizer = torch.optim.SGD(replicated.parameters(), lr=0)
inputs = torch.ones(4, 4)
for _ in range(6):
    replicated(inputs).sum().backward()
    sharded(inputs).sum().backward()
    assert DTensor.from_local(inputs * (rank + 1), tp, [Partial()]).full_tensor().eq(3).all()
    schedule.step(inputs) if rank == 0 else schedule.step(target=inputs)
    if rank == 1:
        dist.all_reduce(inputs.clone(), group=alone)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
