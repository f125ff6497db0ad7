"""One training step of the two linear workloads."""

from collections.abc import Callable

import torch
from torch import nn

from reference_workloads.overlapped_linear.block import MLP, TransformerBlock
from reference_workloads.overlapped_linear.config import ParallelConfig
from reference_workloads.overlapped_linear.group import TensorParallelGroup
from reference_workloads.overlapped_linear.linear import RowParallelLinear, sum_replicated_gradients
from reference_workloads.overlapped_linear.settings import BlockSettings
from reference_workloads.runtime import Runtime


def make_step(
    settings: BlockSettings, config: ParallelConfig, runtime: Runtime
) -> Callable[[], object]:
    """Forward and backward, as in the middle of a network: the input too gets a gradient."""
    group = TensorParallelGroup(runtime, config)
    dtype = getattr(torch, settings.dtype)
    torch.manual_seed(0)
    model = _make_model(settings, group, dtype)

    def activations(features: int, dim: int | None) -> torch.Tensor:
        whole = torch.randn(settings.sequence, settings.batch, features, device=runtime.device)
        shard = whole if dim is None else whole.chunk(group.size, dim)[group.rank]
        return shard.to(dtype, copy=True, memory_format=torch.contiguous_format)

    between_layers = (settings.hidden, 0 if config.sequence_parallel else None)
    grad_output = activations(*between_layers)
    inputs = (
        activations(settings.ffn, 2) if settings.model == "fc2" else activations(*between_layers)
    )
    inputs.requires_grad_()

    def step() -> dict[str, torch.Tensor | None]:
        model.zero_grad()
        inputs.grad = None
        out = model(inputs)
        out.backward(grad_output)
        sum_replicated_gradients(model, group)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        return {"output": out.detach(), "input": inputs.grad, **gradients}

    return step


def _make_model(
    settings: BlockSettings, group: TensorParallelGroup, dtype: torch.dtype
) -> nn.Module:
    if settings.model == "block":
        return TransformerBlock(settings.hidden, settings.heads, settings.ffn, group, dtype)
    if settings.model == "mlp":
        return MLP(settings.hidden, settings.ffn, group, dtype)
    return RowParallelLinear(settings.ffn, settings.hidden, group, "fc2", dtype=dtype)
