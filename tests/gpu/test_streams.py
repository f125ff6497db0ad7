"""The runtime's streams run side by side, honour a wait, and keep their tasks' memory."""

import torch

from reference_workloads.runtime import Runtime
from tests.gpu.capture import stall
from tests.workloads.ranks import run_on_new_ranks

_STALL_S = 0.3
_ELEMENTS = 1 << 20


def test_a_wait_holds_a_missing_one_shows_and_memory_is_not_reused_early(device):
    [seen] = run_on_new_ranks(values_seen, 1, device=device)
    assert seen["after a wait"] == {1}, "a stream ran ahead of the event that it waited for"
    assert seen["after a free"] == {1}, "memory was reused while another stream needed it"
    assert seen["with no wait"] == {0}, (
        "streams do not run side by side, so no test here can find a missing wait; "
        "unset CUDA_LAUNCH_BLOCKING and CUDA_DEVICE_MAX_CONNECTIONS"
    )


def values_seen(device):
    """What a side stream reads of a tensor that is filled with ones."""
    with Runtime(device) as runtime:
        side = runtime.stream("side", high_priority=True)
        # Twice, because loading a kernel for the first time can wait for the whole device.
        return {
            "after a wait": {value_read_beside_a_write(runtime, side, wait=True) for _ in range(2)},
            "after a free": {_value_read_after_a_free(runtime, side) for _ in range(2)},
            "with no wait": {value_read_beside_a_write(runtime, side, wait=False)},
        }


def value_read_beside_a_write(runtime, side, *, wait):
    source = torch.zeros(_ELEMENTS, device=runtime.device)
    side.wait_stream(runtime.main)
    runtime.main.compute("stall", stall, runtime.device, _STALL_S)
    runtime.main.compute("fill", source.fill_, 1)
    if wait:
        side.wait_stream(runtime.main)
    seen = side.compute("mean", torch.mean, source)
    runtime.join()
    return seen.result().item()


def _value_read_after_a_free(runtime, side):
    source = torch.ones(_ELEMENTS, device=runtime.device)
    side.wait_stream(runtime.main)
    side.compute("stall", stall, runtime.device, _STALL_S)
    seen = side.compute("mean", torch.mean, source)
    del source
    # One of these takes the same block, unless it is held back.
    _ = [torch.zeros(_ELEMENTS, device=runtime.device) for _ in range(16)]
    runtime.join()
    return seen.result().item()
