"""The norm kernels give PyTorch's values, and a margin leaves another kernel the room it claims."""

from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_check.jobs.job import Job
from gpu_check.results import CheckError
from reference_workloads.layernorm_sm_margin.norm import LayerNorm, Norm, RMSNorm

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_HIDDEN = 4096
_ROWS = 131072  # 1 GiB, which takes even the fastest GPU far longer than a launch does.


def main(job: Job) -> str:
    check_values(LayerNorm(1000, sm_margin=2, device=job.device))
    check_values(RMSNorm(_HIDDEN, sm_margin=2, device=job.device, dtype=torch.bfloat16))
    if not job.on_gpu:
        return "values match; a CPU has no SMs, so the margin was not timed"
    margin = torch.cuda.get_device_properties(job.device).multi_processor_count // 4
    full, spared = (second_kernel_end(job, each, margin, _ROWS) for each in (0, margin))
    return f"values match; {judge_margin(full, spared, margin)}"


def check_values(norm: Norm) -> None:
    """Output and gradients against PyTorch in float64, with more rows than any grid has blocks."""
    torch.manual_seed(0)
    dtype, device = norm.weight.dtype, norm.weight.device
    with torch.no_grad():
        for parameter in norm.parameters():
            parameter.normal_()
    rows = 2 * norm.grid(2**30, dtype) + 3 if device.type == "cuda" else 67
    x, dy = torch.randn(2, rows * 4, norm.hidden, device=device, dtype=dtype)
    inputs = [x.requires_grad_(), *norm.parameters()]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    reference: Callable[..., Tensor] = F.layer_norm if norm.centered else F.rms_norm
    y, exact_y = norm(x), reference(exact[0], [norm.hidden], *exact[1:], eps=norm.eps)
    got = [y, *torch.autograd.grad(y, inputs, dy)]
    expected = [exact_y, *torch.autograd.grad(exact_y, exact, dy.double())]
    for name, ours, theirs in zip(["y", "dx", "dgamma", "dbeta"], got, expected, strict=False):
        error = ((ours.double() - theirs).norm() / theirs.norm()).item()
        if not error <= _TOLERANCES[dtype]:
            raise CheckError(f"{type(norm).__name__}: {name} is off by {error:.2g} of its norm")


def second_kernel_end(job: Job, margin: int, second_sms: int, rows: int) -> float:
    """When a short kernel that starts under a long norm ends, as a share of that norm's time.

    The short one is the same norm with blocks for `second_sms` SMs, so it needs exactly the room
    that such a margin should leave, and finds none in a device that is really full.
    """

    def norm(margin: int) -> LayerNorm:
        margins = {"forward": margin, "inference": margin}
        return LayerNorm(_HIDDEN, sm_margin=margins, device=job.device, dtype=torch.bfloat16)

    def rows_of(count: int) -> Tensor:
        return torch.ones(count, _HIDDEN, device=job.device, dtype=torch.bfloat16)

    first, second = norm(margin), norm(0)
    blocks = second.grid(2**30, torch.bfloat16) - norm(second_sms).grid(2**30, torch.bfloat16)
    many, few = rows_of(rows), rows_of(blocks)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    shares: list[float] = []
    for _ in range(7):
        start, first_end, second_end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        job.stall(0.02)  # The host launches all that follows in this time.
        start.record(main)
        first.infer(many, many)
        first_end.record(main)
        side.wait_event(start)
        with torch.cuda.stream(side):
            job.stall(50e-6)  # So that the long norm gets the SMs first.
            second.infer(few, few)
        second_end.record(side)
        torch.cuda.synchronize()
        shares.append(start.elapsed_time(second_end) / start.elapsed_time(first_end))
    return median(shares)


def judge_margin(full: float, spared: float, margin: int) -> str:
    """Describe `second_kernel_end` without and with a margin; raise CheckError if it is wrong."""
    detail = (
        f"a second kernel ends at {100 * full:.0f} % of a norm with no margin, "
        f"and at {100 * spared:.0f} % with {margin} SMs spared"
    )
    if full < 0.5:
        raise CheckError(f"a norm with no margin does not fill the device: {detail}")
    if spared >= 0.5:
        raise CheckError(f"the margin leaves no room: {detail}")
    return detail
