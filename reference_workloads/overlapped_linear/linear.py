"""Column- and row-parallel linear modules."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from reference_workloads.overlapped_linear.config import COLUMN_LAYERS, ROW_LAYERS
from reference_workloads.overlapped_linear.group import TensorParallelGroup
from reference_workloads.overlapped_linear.passes import ColumnPasses, Passes, RowPasses
from reference_workloads.overlapped_linear.sizes import check_linear, check_tokens
from reference_workloads.runtime import label

_INITIAL_STD = 0.02


class _LinearFunction(torch.autograd.Function):
    """Acts as the host: it enqueues a pass, and joins the streams before autograd goes on."""

    @staticmethod
    def forward(
        ctx: Any, passes: Passes, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.passes = passes
        ctx.save_for_backward(inputs, weight)
        out = passes.forward(inputs, weight, bias)
        passes.group.runtime.join()
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        passes: Passes = ctx.passes
        _, dgrad, wgrad, bgrad = ctx.needs_input_grad
        inputs, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        gradients = passes.backward(grad_output, inputs, weight, dgrad, wgrad)
        grad_bias = None
        if bgrad:
            with label(f"{passes.name} bgrad"):
                grad_bias = passes.group.main.compute("sum", torch.sum, grad_output, 0)
        passes.group.runtime.join()
        return None, *gradients, None if grad_bias is None else grad_bias.result()


class _ParallelLinear(nn.Module):
    _names: ClassVar[Sequence[str]]
    _passes_type: ClassVar[type[Passes]]
    _split_dim: ClassVar[int]
    """The dimension of the [out, in] weight that the ranks share out."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: TensorParallelGroup,
        name: str,
        *,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Features count all ranks. `name` picks the layer's keys in `ub_tp_comm_overlap_cfg`."""
        super().__init__()
        if name not in self._names:
            names = " or ".join(self._names)
            raise ValueError(f"a {type(self).__name__} is named {names}, not {name!r}")
        check_linear(name, in_features, out_features, group.config, group.size)
        self.in_features, self.out_features = in_features, out_features
        self.group, self.name = group, name
        self._passes = self._passes_type(group, name)
        # Drawn whole, so that ranks with equal seeds hold different parts of one matrix.
        whole = torch.empty(out_features, in_features, dtype=dtype, device=group.runtime.device)
        shard = self._shard(whole.normal_(std=_INITIAL_STD), self._split_dim)
        self.weight = nn.Parameter(shard.clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(whole.new_zeros(len(shard))) if bias else None

    @torch.no_grad()
    def load_unsharded(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Take this rank's part of an ordinary linear layer's parameters."""
        expected = [[self.out_features, self.in_features]]
        expected += [] if self.bias is None else [[self.out_features]]
        given = [list(tensor.shape) for tensor in (weight, bias) if tensor is not None]
        if given != expected:
            raise ValueError(f"{self.name}: expected parameters of shapes {expected}, not {given}")
        self.weight.copy_(self._shard(weight, self._split_dim))
        if self.bias is not None and bias is not None:
            self.bias.copy_(self._shard(bias, 0) if self._split_dim == 0 else bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """[sequence, ..., features] in and out. Sequence parallelism shards the first dimension."""
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        device = weight.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            inputs, weight = inputs.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        self._check_inputs(inputs, weight)
        with torch.autocast(device, enabled=False):
            out: Tensor = _LinearFunction.apply(  # type: ignore[no-untyped-call]
                self._passes, inputs.flatten(0, -2), weight, bias
            )
        return out.view(-1, *inputs.shape[1:-1], len(weight))

    def extra_repr(self) -> str:
        return f"{self.name}, {self.in_features} -> {self.out_features} on {self.group.size} ranks"

    def _check_inputs(self, inputs: Tensor, weight: Tensor) -> None:
        if inputs.dim() < 2 or inputs.shape[-1] != weight.shape[1] or not inputs.numel():
            raise ValueError(
                f"{self.name}: expected input of shape [sequence, ..., {weight.shape[1]}], "
                f"not {list(inputs.shape)}"
            )
        if (inputs.dtype, inputs.device) != (weight.dtype, weight.device):
            raise ValueError(
                f"{self.name}: the input is {inputs.dtype} on {inputs.device}, "
                f"but the weight is {weight.dtype} on {weight.device}"
            )
        config, ranks = self.group.config, self.group.size
        is_shard = config.sequence_parallel and self._split_dim == 0
        sequence = len(inputs) * (ranks if is_shard else 1)
        check_tokens(sequence, inputs.shape[1:-1].numel(), config, ranks)

    def _shard(self, whole: Tensor, dim: int) -> Tensor:
        return whole.tensor_split(self.group.size, dim)[self.group.rank]


class ColumnParallelLinear(_ParallelLinear):
    """`qkv` or `fc1`: takes a token shard, and gives all tokens of a share of the features."""

    _names = COLUMN_LAYERS
    _passes_type = ColumnPasses
    _split_dim = 0


class RowParallelLinear(_ParallelLinear):
    """`proj` or `fc2`: takes all tokens of a share of the features, and gives a token shard.

    Every rank holds the whole bias; see `sum_replicated_gradients`.
    """

    _names = ROW_LAYERS
    _passes_type = RowPasses
    _split_dim = 1


def sum_replicated_gradients(model: nn.Module, group: TensorParallelGroup) -> None:
    """Call once after the last backward pass of a step, on every rank.

    Under sequence parallelism a parameter that is not sharded, such as a norm's or a row-parallel
    bias, has seen only this rank's tokens. One all-reduce completes all those gradients.
    """
    sharded = {
        parameter
        for layer in model.modules()
        if isinstance(layer, _ParallelLinear)
        for parameter in (layer.parameters() if layer._split_dim == 0 else [layer.weight])
    }
    gradients = [
        parameter.grad
        for parameter in model.parameters()
        if parameter not in sharded and parameter.grad is not None
    ]
    if not gradients or not group.config.sequence_parallel:
        return
    with label("replicated gradients"), torch.no_grad():
        flat = group.main.compute("copy", _flatten, gradients)
        group.main.compute("copy", _unflatten_into, gradients, group.blocking.all_reduce(flat))
    group.runtime.join()


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))
