"""What an implementation of the norm provides. Tensors are contiguous and rows are [R, H]."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from reference_workloads.layernorm_sm_margin.grid import Capacity


@dataclass(frozen=True)
class NormSpec:
    """Everything that selects a kernel."""

    hidden: int
    centered: bool
    """True for LayerNorm, which subtracts the mean and adds a bias; False for RMSNorm."""
    zero_centered_gamma: bool
    eps: float
    input_dtype: torch.dtype
    parameter_dtype: torch.dtype


class Statistics(NamedTuple):
    """Per-row values in float32 that the backward pass reuses. RMSNorm has no mean."""

    mean: Tensor | None
    rstd: Tensor


class Backend(Protocol):
    """Implemented by the modules `torch_backend` and `triton_backend`."""

    def capacity(self, spec: NormSpec, device: torch.device, *, backward: bool) -> Capacity:
        """How many blocks of the forward or the backward kernel fit on the device."""

    def forward(
        self, spec: NormSpec, grid: int, x: Tensor, gamma: Tensor, beta: Tensor | None, y: Tensor
    ) -> Statistics:
        """Write the normalised rows to `y`."""

    def backward(
        self, spec: NormSpec, grid: int, dy: Tensor, x: Tensor, gamma: Tensor, saved: Statistics
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the gradients of x, gamma and beta."""
