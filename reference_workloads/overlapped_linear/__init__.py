"""Tensor-parallel linears whose collectives overlap their GEMMs, in high precision or MXFP8.

`config.py` lists the methods that each GEMM can use:
- `ring_exchange` multiplies one rank's tokens while another's travel. With `aggregate`, neighbours
  first swap shards, which stays exposed, and a ring of half the ranks moves double shards.
- `pipeline` cuts the GEMM into `num_splits` blocks. The last one's reduce-scatter stays exposed.
- `bulk` runs a whole collective beside a whole GEMM that does not need it.

Unlike in NeMo and TransformerEngine:
- Transfers are NCCL or gloo calls on one side stream. Keys that tune userbuffers are refused.
- A misspelt GEMM, or the knob without sequence parallelism, is an error.
- There are no finer switches such as `tp_comm_overlap_ag`, and wgrad cannot be delayed.
"""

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
