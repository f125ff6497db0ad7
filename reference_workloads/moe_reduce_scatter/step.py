"""One step of the workload: the layer's forward pass, and optionally its backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from reference_workloads.moe_reduce_scatter.collectives import PeerCollectives
from reference_workloads.moe_reduce_scatter.layer import MoELayer
from reference_workloads.moe_reduce_scatter.workload import Settings
from reference_workloads.runtime import Runtime


def make_step(variant: str, settings: Settings, runtime: Runtime) -> Callable[[], Tensor]:
    device, dtype = runtime.device, getattr(torch, settings.dtype)
    sums = PeerCollectives(
        runtime.communicator(runtime.main),
        device,
        buffer_bytes=settings.buffer_bytes,
        timeout_s=settings.timeout_s,
    )
    layer = MoELayer(
        settings.shape,
        runtime.keep(sums),
        reduce_scatter=variant == "reduce-scatter",
        split_last_dim=settings.split_last_dim,
        device=device,
        dtype=dtype,
    )
    generator = torch.Generator(device).manual_seed(1000 + runtime.rank)
    size = (settings.tokens, settings.hidden // runtime.world_size)
    x = torch.randn(size, generator=generator, device=device, dtype=dtype, requires_grad=True)

    def step() -> Tensor:
        with torch.set_grad_enabled(settings.backward):
            y: Tensor = layer(x)
        if settings.backward:
            # The gradient of |y|^2 / 2 is y itself.
            torch.autograd.grad(y, [x, *layer.parameters()], y.detach())
        return y

    return step
