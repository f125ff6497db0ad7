"""Stalls, times and captures steps with torch alone."""

import gzip
import json
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

_WARM_UP_STEPS = 2
# Only the ratios of the stalls matter, so a rough figure will do.
_CYCLES_PER_SECOND = 1.5e9


def stall(device, seconds):
    """As a task, hold the stream for about `seconds`: on a GPU, with one thread's kernel."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
    else:
        time.sleep(seconds)


def time_step(step):
    """Nanoseconds on the host's clock."""
    started = time.perf_counter_ns()
    step()
    return time.perf_counter_ns() - started


def capture(device, step, steps, folder, *, sync_events=True):
    """Save this rank's trace in `folder`, and return the steps' times."""
    on_gpu = device.type == "cuda"
    profile = torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])],
        schedule=torch.profiler.schedule(wait=0, warmup=_WARM_UP_STEPS, active=steps, repeat=1),
        experimental_config=torch._C._profiler._ExperimentalConfig(
            enable_cuda_sync_events=sync_events and on_gpu, profile_all_threads=True
        ),
    )
    times = []
    with profile:
        for _ in range(_WARM_UP_STEPS + steps):
            times.append(time_step(step))
            profile.step()
    folder.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(folder / f"rank-{dist.get_rank()}.json.gz"))
    return times[_WARM_UP_STEPS:]


def categories_in(trace):
    """How many events of each category a gzipped trace has."""
    events = json.loads(gzip.decompress(trace.read_bytes()), strict=False)["traceEvents"]
    return Counter(event.get("cat") for event in events)
