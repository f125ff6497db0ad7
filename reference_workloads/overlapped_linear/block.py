"""A pre-norm transformer block made of the parallel linears.

Activations are [sequence, batch, hidden]. With sequence parallelism each rank holds a run of the
sequence between the layers.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reference_workloads.overlapped_linear.group import TensorParallelGroup
from reference_workloads.overlapped_linear.linear import ColumnParallelLinear, RowParallelLinear
from reference_workloads.overlapped_linear.sizes import check_attention
from reference_workloads.runtime import Runtime, differentiable_task


class SelfAttention(nn.Module):
    """x + proj(attention(qkv(norm(x)))), causal. `qkv` gives each head's q, k and v in turn."""

    def __init__(
        self, hidden: int, heads: int, group: TensorParallelGroup, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_attention(hidden, heads, group.config, group.size)
        self._runtime = group.runtime
        self._head_size = hidden // heads
        self.norm = nn.LayerNorm(hidden, device=group.runtime.device, dtype=dtype)
        self.qkv = ColumnParallelLinear(hidden, 3 * hidden, group, "qkv", dtype=dtype)
        self.proj = RowParallelLinear(hidden, hidden, group, "proj", dtype=dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        qkv = self.qkv(_normalize(self._runtime, self.norm, inputs))
        out: Tensor = self.proj(_on_main(self._runtime, "attention", self._attend, qkv))
        return inputs + out

    def _attend(self, qkv: Tensor) -> Tensor:
        by_head = qkv.unflatten(-1, (-1, 3, self._head_size))
        query, key, value = by_head.permute(3, 1, 2, 0, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.permute(2, 0, 1, 3).flatten(2).contiguous()


class MLP(nn.Module):
    """x + fc2(gelu(fc1(norm(x))))."""

    def __init__(
        self, hidden: int, ffn: int, group: TensorParallelGroup, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self._runtime = group.runtime
        self.norm = nn.LayerNorm(hidden, device=group.runtime.device, dtype=dtype)
        self.fc1 = ColumnParallelLinear(hidden, ffn, group, "fc1", dtype=dtype)
        self.fc2 = RowParallelLinear(ffn, hidden, group, "fc2", dtype=dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        wide = self.fc1(_normalize(self._runtime, self.norm, inputs))
        out: Tensor = self.fc2(_on_main(self._runtime, "gelu", F.gelu, wide))
        return inputs + out


class TransformerBlock(nn.Module):
    """Self-attention, then the MLP."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        ffn: int,
        group: TensorParallelGroup,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.attention = SelfAttention(hidden, heads, group, dtype)
        self.mlp = MLP(hidden, ffn, group, dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        out: Tensor = self.mlp(self.attention(inputs))
        return out


def _normalize(runtime: Runtime, norm: nn.LayerNorm, inputs: Tensor) -> Tensor:
    def layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(inputs, norm.normalized_shape, weight, bias, norm.eps)

    return _on_main(runtime, "layer_norm", layer_norm, inputs, norm.weight, norm.bias)


def _on_main(
    runtime: Runtime, name: str, function: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """`function(*inputs)` on the compute stream, backward too. On CUDA that takes no effort."""
    if runtime.device.type == "cuda":
        return function(*inputs)
    out: Tensor = differentiable_task(runtime.main, name, function, *inputs)
    return out
