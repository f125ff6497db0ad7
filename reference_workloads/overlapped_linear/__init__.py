"""Tensor-parallel linears whose collectives overlap their GEMMs, in high precision or MXFP8."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reference_workloads.overlapped_linear.block import MLP, SelfAttention, TransformerBlock
    from reference_workloads.overlapped_linear.config import ParallelConfig
    from reference_workloads.overlapped_linear.group import TensorParallelGroup
    from reference_workloads.overlapped_linear.linear import (
        ColumnParallelLinear,
        RowParallelLinear,
        sum_replicated_gradients,
    )

__all__ = [
    "MLP",
    "ColumnParallelLinear",
    "ParallelConfig",
    "RowParallelLinear",
    "SelfAttention",
    "TensorParallelGroup",
    "TransformerBlock",
    "sum_replicated_gradients",
]


# Imported on first use, since the workloads' definitions in this package load without torch.
def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("config", "group", "linear", "block"):
            if name in (members := vars(resolve_name(f"{__name__}.{module}:"))):
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
