"""What torch.profiler adds to a step, with and without its records of waits and synchronisation."""

from statistics import median

import pytest
import torch

from reference_workloads.runtime import Runtime
from tests.gpu.capture import capture, categories_in, time_step
from tests.workloads.ranks import run_on_new_ranks

_LAYERS, _STEPS, _ROUNDS = 40, 8, 3


def test_sync_events_appear_only_when_asked_for(device, tmp_path, note):
    (steps,) = run_on_new_ranks(_step_times, 1, tmp_path, device=device)
    for name, (plain, *profiled) in steps.items():
        without, with_sync = (100 * (time / plain - 1) for time in profiled)
        note(
            f"{name}: {plain / 1e6:.2f} ms a step, {without:+.0f} % profiled, "
            f"{with_sync:+.0f} % with sync events"
        )
    assert not categories_in(tmp_path / "False/rank-0.json.gz")["cuda_sync"]
    assert bool(categories_in(tmp_path / "True/rank-0.json.gz")["cuda_sync"]) == (device == "cuda")


@pytest.mark.parametrize("teardown", ["0", "1"])
def test_what_cupti_costs_once_the_profiler_has_stopped(device, tmp_path, note, teardown):
    """`record` assumes that a capture never makes the steps after it faster."""
    variables = {"TEARDOWN_CUPTI": teardown}
    [(before, after)] = run_on_new_ranks(
        _around_a_capture, 1, tmp_path, device=device, variables=variables
    )
    note(
        f"TEARDOWN_CUPTI={teardown}: {before / 1e6:.2f} ms a step before the capture, "
        f"{100 * (after / before - 1):+.0f} % after it"
    )
    assert after > (0.8 * before if device == "cuda" else 0)


def _around_a_capture(device, folder):
    with Runtime(device) as runtime:
        step = _make_step(runtime, runtime.stream("side"), 64)
        before = _median_step(step)
        capture(device, step, _STEPS, folder)
        return before, _median_step(step)


def _median_step(step):
    return median([time_step(step) for _ in range((1 + _ROUNDS) * _STEPS)][_STEPS:])


def _step_times(device, folder):
    """For each size of kernel: the median step unprofiled, profiled, and with sync events too."""
    widths = {"small kernels": 64, "large kernels": 4096 if device.type == "cuda" else 192}
    with Runtime(device) as runtime:
        side = runtime.stream("side")
        steps = {name: _make_step(runtime, side, width) for name, width in widths.items()}
        # These come first, because CUPTI stays attached once it has been used.
        plain = {name: _median_step(step) for name, step in steps.items()}
        return {name: (plain[name], *_profiled(device, steps[name], folder)) for name in steps}


def _make_step(runtime, side, width):
    """Two waits between streams for each GEMM: far more than most jobs have."""
    dtype = torch.float16 if runtime.device.type == "cuda" else torch.float32
    matrix = torch.randn(width, width, device=runtime.device, dtype=dtype)

    def step():
        for _ in range(_LAYERS):
            torch.mm(matrix, matrix)
            side.wait_stream(runtime.main)
            runtime.main.wait_stream(side)
        runtime.main.synchronize()

    return step


def _profiled(device, step, folder):
    """The median step without sync events and with them, taken in turns."""
    times = {False: [], True: []}
    for asked in [False, True] * _ROUNDS:
        times[asked] += capture(device, step, _STEPS, folder / str(asked), sync_events=asked)
    return median(times[False]), median(times[True])
