"""The norm kernels give PyTorch's values, and a margin leaves another kernel the room it claims."""

from statistics import median

import torch

from reference_workloads.layernorm_sm_margin.norm import LayerNorm
from tests.gpu.capture import stall
from tests.workloads.ranks import run_on_new_ranks
from tests.workloads.test_layernorm_modules import KINDS, check_kernels, run_against_reference

_HIDDEN = 4096
_ROWS = 131072  # 1 GiB, which takes even the fastest GPU far longer than a launch does.


def _check_values(device):
    check_kernels(device.type)
    for kind, zero_centered in KINDS:  # More rows than any grid has blocks.
        run_against_reference(kind, zero_centered, (8191, _HIDDEN), torch.bfloat16, 16, device)
    norms = (LayerNorm(_HIDDEN, sm_margin=margin, device=device) for margin in (0, 16))
    return [norm.grid(1 << 20, torch.float32) for norm in norms]


def test_the_triton_norms_match_pytorch_and_their_grid_follows_the_margin(device, on_gpu):
    [(full, less)] = run_on_new_ranks(_check_values, 1, device=device)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    assert full * (sms - 16) == less * sms


def _without_and_with(device, margin):
    return [second_kernel_end(device, each, margin, _ROWS) for each in (0, margin)]


def test_a_short_kernel_runs_beside_a_long_norm_only_with_a_margin(device, on_gpu, note):
    margin = torch.cuda.get_device_properties(0).multi_processor_count // 4
    [(full, spared)] = run_on_new_ranks(_without_and_with, 1, margin, device=device)
    note(f"it ends at {full:.0%} of a norm with no margin, and at {spared:.0%} with {margin} SMs")
    assert full >= 0.5, "a norm with no margin does not fill the device"
    assert spared < 0.5, "the margin leaves no room"


def second_kernel_end(device, margin, second_sms, rows):
    """When a short kernel that starts under a long norm ends, as a share of that norm's time.

    The short one is the same norm with blocks for `second_sms` SMs, so it needs exactly the room
    that such a margin should leave, and finds none in a device that is really full.
    """

    def norm(margin):
        margins = {"forward": margin, "inference": margin}
        return LayerNorm(_HIDDEN, sm_margin=margins, device=device, dtype=torch.bfloat16)

    def rows_of(count):
        return torch.ones(count, _HIDDEN, device=device, dtype=torch.bfloat16)

    first, second = norm(margin), norm(0)
    blocks = second.grid(2**30, torch.bfloat16) - norm(second_sms).grid(2**30, torch.bfloat16)
    many, few = rows_of(rows), rows_of(blocks)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    shares = []
    for _ in range(7):
        start, first_end, second_end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        stall(device, 0.02)  # The host launches all that follows in this time.
        start.record(main)
        first.infer(many, many)
        first_end.record(main)
        side.wait_event(start)
        with torch.cuda.stream(side):
            stall(device, 50e-6)  # So that the long norm gets the SMs first.
            second.infer(few, few)
        second_end.record(side)
        torch.cuda.synchronize()
        shares.append(start.elapsed_time(second_end) / start.elapsed_time(first_end))
    return median(shares)
