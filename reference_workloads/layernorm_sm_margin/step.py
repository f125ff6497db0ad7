"""One step of the workload: a validation pass over one batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from reference_workloads.layernorm_sm_margin.norm import LayerNorm, RMSNorm
from reference_workloads.layernorm_sm_margin.validation import Block, ValidationPass
from reference_workloads.layernorm_sm_margin.workload import Settings
from reference_workloads.runtime import Handle, Runtime


def make_step(variant: str, settings: Settings, runtime: Runtime) -> Callable[[], Handle[Tensor]]:
    device, dtype = runtime.device, getattr(torch, settings.dtype)
    # A mapping overrides the NVTE_* variables, which could otherwise make the variants alike.
    margins = {
        "forward": settings.margin,
        "backward": settings.margin,
        "inference": settings.margin if variant == "margin" else 0,
    }

    def block() -> Block:
        norm = (LayerNorm if settings.norm == "layernorm" else RMSNorm)(
            settings.hidden,
            zero_centered_gamma=settings.zero_centered_gamma,
            sm_margin=margins,
            device=device,
            dtype=dtype,
        )
        return Block(norm, settings.ffn).eval()

    torch.manual_seed(0)
    blocks = [block() for _ in range(settings.layers)]
    validation = ValidationPass(blocks, runtime, settings.comm_sms)
    torch.manual_seed(1 + runtime.rank)
    batch = torch.randn(settings.tokens, settings.hidden, device=device, dtype=dtype)
    return lambda: validation(batch)
