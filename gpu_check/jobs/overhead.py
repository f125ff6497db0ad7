"""What torch.profiler adds to a step, with and without its records of waits and synchronisation."""

from collections.abc import Callable
from statistics import median

import torch

from gpu_check.jobs.capture import capture, time_step
from gpu_check.jobs.job import Job
from gpu_check.results import CheckError
from reference_workloads.runtime import Runtime, Stream

_LAYERS, _STEPS, _ROUNDS = 40, 8, 3


def main(job: Job) -> str:
    widths = {"small kernels": 64, "large kernels": 4096 if job.on_gpu else 192}
    with Runtime(job.device) as runtime:
        side = runtime.stream("side")
        steps = {name: _make_step(runtime, side, width) for name, width in widths.items()}
        # These come first, because CUPTI stays attached once it has been used.
        plain = {
            name: median([time_step(step) for _ in range((1 + _ROUNDS) * _STEPS)][_STEPS:])
            for name, step in steps.items()
        }
        details = []
        for name, step in steps.items():
            without, with_sync = (100 * (time / plain[name] - 1) for time in _profiled(job, step))
            details.append(
                f"{name}: {plain[name] / 1e6:.2f} ms a step, {without:+.0f} % profiled, "
                f"{with_sync:+.0f} % with sync events"
            )
    return "; ".join(details)


def _make_step(runtime: Runtime, side: Stream, width: int) -> Callable[[], None]:
    """Two waits between streams for each GEMM: far more than most jobs have."""
    dtype = torch.float16 if runtime.device.type == "cuda" else torch.float32
    matrix = torch.randn(width, width, device=runtime.device, dtype=dtype)

    def step() -> None:
        for _ in range(_LAYERS):
            torch.mm(matrix, matrix)
            side.wait_stream(runtime.main)
            runtime.main.wait_stream(side)
        runtime.main.synchronize()

    return step


def _profiled(job: Job, step: Callable[[], None]) -> tuple[float, float]:
    """The median step without sync events and with them, taken in turns."""
    times: dict[bool, list[int]] = {False: [], True: []}
    for sync_events in [False, True] * _ROUNDS:
        taken, categories = capture(job, step, _STEPS, job.scratch, sync_events=sync_events)
        if job.on_gpu and sync_events != (categories["cuda_sync"] > 0):
            raise CheckError(
                f"with sync events {'on' if sync_events else 'off'}, "
                f"the trace has {categories['cuda_sync']} of them"
            )
        times[sync_events] += taken
    return median(times[False]), median(times[True])
