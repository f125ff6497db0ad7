"""Captures a job, then runs it with each change that `predict` will be asked about.

    host     [ prepare 10 ms ]
    compute                   [ 8 kernels of 1 ms ][sum]
    side                      [ 6 ms         ]

Doubling the side kernel costs 4 ms and not 6, which only a replay of the dependencies can tell.
The kernels are stalls, since those alone can be doubled exactly and do not slow each other.
"""

import json
import time
from collections.abc import Callable
from statistics import mean

import torch

from gpu_check.jobs.capture import capture
from gpu_check.jobs.job import Job
from reference_workloads.runtime import Runtime, Stream, label

# Seconds of the host's work, and of the side kernel.
_VERSIONS = {"before": (0.01, 0.006), "longer-kernel": (0.01, 0.012), "faster-host": (0.005, 0.006)}
_STEPS = 10


def main(job: Job) -> str:
    step_ns = {}
    with Runtime(job.device) as runtime:
        side = runtime.stream("side")
        for name, (host_s, side_s) in _VERSIONS.items():
            step = _make_step(job, runtime, side, host_s, side_s)
            for _ in range(_STEPS):  # Stalls count cycles, so let the GPU's clock settle.
                step()
            times, _ = capture(job, step, _STEPS, job.traces / f"rerun-{name}")
            step_ns[name] = mean(times)
    (job.traces / "rerun.json").write_text(json.dumps(step_ns))
    return ", ".join(f"{name} {time / 1e6:.2f} ms" for name, time in step_ns.items())


def _make_step(
    job: Job, runtime: Runtime, side: Stream, host_s: float, side_s: float
) -> Callable[[], None]:
    values = torch.ones(1024, device=job.device)

    def step() -> None:
        with label("prepare"):
            end = time.perf_counter() + host_s
            while time.perf_counter() < end:
                pass
        side.wait_stream(runtime.main)
        with label("side_kernel"):
            side.compute("stall", job.stall, side_s)
        with label("main_kernels"):
            for _ in range(8):
                runtime.main.compute("stall", job.stall, 0.001)
        runtime.main.wait_stream(side)
        runtime.main.compute("sum", torch.sum, values).result().item()

    return step
