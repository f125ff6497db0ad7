"""Captures and times steps with torch.profiler alone."""

import gzip
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from gpu_check.jobs.job import Job
from gpu_check.results import CheckError

_WARM_UP_STEPS = 2


def time_step(step: Callable[[], object]) -> int:
    """Nanoseconds on the host's clock."""
    started = time.perf_counter_ns()
    step()
    return time.perf_counter_ns() - started


def capture(
    job: Job, step: Callable[[], object], steps: int, folder: Path, *, sync_events: bool = True
) -> tuple[list[int], Counter[str]]:
    """Save this rank's trace in `folder`. Returns the steps' times, and events by category."""
    profile = torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if job.on_gpu else [])],
        schedule=torch.profiler.schedule(wait=0, warmup=_WARM_UP_STEPS, active=steps, repeat=1),
        experimental_config=torch._C._profiler._ExperimentalConfig(
            enable_cuda_sync_events=sync_events and job.on_gpu, profile_all_threads=True
        ),
    )
    times = []
    with profile:
        for _ in range(_WARM_UP_STEPS + steps):
            times.append(time_step(step))
            profile.step()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank-{job.rank}.json.gz"
    profile.export_chrome_trace(str(path))
    events = json.loads(gzip.decompress(path.read_bytes()), strict=False)["traceEvents"]
    categories = Counter(event.get("cat") for event in events)
    if job.on_gpu and not categories["kernel"]:
        raise CheckError("the trace has no kernels; the log may say why CUPTI did not start")
    return times[_WARM_UP_STEPS:], categories
