"""Launches the Triton kernels, on a GPU or in Triton's interpreter."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from reference_workloads.layernorm_sm_margin import kernels
from reference_workloads.layernorm_sm_margin.backend import NormSpec, Statistics
from reference_workloads.layernorm_sm_margin.grid import (
    MODELLED,
    Capacity,
    check_row_fits,
    resident_blocks,
    rows_per_pass,
)

FINALIZE_TILE = 32


def launch_options(spec: NormSpec) -> dict[str, Any]:
    """The compile-time arguments of both persistent kernels."""
    check_row_fits(spec.hidden)
    columns = triton.next_power_of_2(spec.hidden)
    rows = rows_per_pass(spec.hidden)
    return {
        "HIDDEN": spec.hidden,
        "COLUMNS": columns,
        "ROWS": rows,
        "CENTERED": spec.centered,
        "ZERO_CENTERED": spec.zero_centered_gamma,
        "num_warps": min(16, max(4, rows * columns // 512)),
    }


@functools.cache
def capacity(spec: NormSpec, device: torch.device, *, backward: bool) -> Capacity:
    if triton.knobs.runtime.interpret:
        return MODELLED
    with torch.cuda.device(device):
        compiled = compile_kernel(spec, backward=backward)
        # The register count is known only once the kernel is loaded, which indexing does.
        compiled[1, 1, 1]
    properties = torch.cuda.get_device_properties(device)
    blocks = resident_blocks(
        warps=compiled.metadata.num_warps,
        registers=compiled.n_regs,
        shared_bytes=compiled.metadata.shared,
        sm_threads=properties.max_threads_per_multi_processor,
        sm_shared_bytes=properties.shared_memory_per_multiprocessor,
    )
    return Capacity(properties.multi_processor_count, blocks)


def compile_kernel(spec: NormSpec, *, backward: bool) -> Any:
    """Compile without launching. Triton takes a dtype in place of each tensor."""
    data, parameter, sums = spec.input_dtype, spec.parameter_dtype, torch.float32
    beta, if_centered = (parameter, sums) if spec.centered else (None, None)
    options = launch_options(spec)
    if backward:
        return kernels.persistent_norm_backward.warmup(
            data,
            data,
            parameter,
            if_centered,
            sums,
            data,
            sums,
            if_centered,
            1,
            grid=(1,),
            **options,
        )
    return kernels.persistent_norm_forward.warmup(
        data, parameter, beta, data, if_centered, sums, 1, spec.eps, grid=(1,), **options
    )


def forward(
    spec: NormSpec, grid: int, x: Tensor, gamma: Tensor, beta: Tensor | None, y: Tensor
) -> Statistics:
    rstd = x.new_empty(len(x), dtype=torch.float32)
    mean = torch.empty_like(rstd) if spec.centered else None
    with torch.cuda.device_of(x):
        kernels.persistent_norm_forward[(grid,)](
            x, gamma, beta, y, mean, rstd, len(x), spec.eps, **launch_options(spec)
        )
    return Statistics(mean, rstd)


def backward(
    spec: NormSpec, grid: int, dy: Tensor, x: Tensor, gamma: Tensor, saved: Statistics
) -> tuple[Tensor, Tensor, Tensor | None]:
    dx = torch.empty_like(x)
    dgamma_parts = x.new_empty(grid, spec.hidden, dtype=torch.float32)
    dbeta_parts = torch.empty_like(dgamma_parts) if spec.centered else None
    with torch.cuda.device_of(x):
        kernels.persistent_norm_backward[(grid,)](
            dy, x, gamma, *saved, dx, dgamma_parts, dbeta_parts, len(x), **launch_options(spec)
        )
        dgamma = _finalize(dgamma_parts, gamma.dtype)
        dbeta = None if dbeta_parts is None else _finalize(dbeta_parts, gamma.dtype)
    return dx, dgamma, dbeta


def _finalize(parts: Tensor, dtype: torch.dtype) -> Tensor:
    count, hidden = parts.shape
    total = parts.new_empty(hidden, dtype=dtype)
    kernels.norm_backward_finalize[(triton.cdiv(hidden, FINALIZE_TILE),)](
        parts, total, count, HIDDEN=hidden, TILE=FINALIZE_TILE
    )
    return total
