"""The runtime's streams run side by side, honour a wait, and keep their tasks' memory."""

import torch

from gpu_check.jobs.job import Job
from gpu_check.results import CheckError
from reference_workloads.runtime import Runtime, Stream

_STALL_S = 0.3
_ELEMENTS = 1 << 20


def main(job: Job) -> str:
    with Runtime(job.device) as runtime:
        side = runtime.stream("side", high_priority=True)
        # Twice, because loading a kernel for the first time can wait for the whole device.
        for _ in range(2):
            if _value_read_beside_a_write(job, runtime, side, wait=True) != 1:
                raise CheckError("a stream ran ahead of the event that it waited for")
            if _value_read_after_a_free(job, runtime, side) != 1:
                raise CheckError("a tensor's memory was reused while another stream needed it")
        if _value_read_beside_a_write(job, runtime, side, wait=False) != 0:
            raise CheckError(
                "streams do not run side by side, so no check here can find a missing wait; "
                "unset CUDA_LAUNCH_BLOCKING and CUDA_DEVICE_MAX_CONNECTIONS"
            )
    return "a wait holds, a missing wait shows, and memory is not reused early"


def _value_read_beside_a_write(job: Job, runtime: Runtime, side: Stream, *, wait: bool) -> float:
    source = torch.zeros(_ELEMENTS, device=job.device)
    side.wait_stream(runtime.main)
    runtime.main.compute("stall", job.stall, _STALL_S)
    runtime.main.compute("fill", source.fill_, 1)
    if wait:
        side.wait_stream(runtime.main)
    seen = side.compute("mean", torch.mean, source)
    runtime.join()
    return seen.result().item()


def _value_read_after_a_free(job: Job, runtime: Runtime, side: Stream) -> float:
    source = torch.ones(_ELEMENTS, device=job.device)
    side.wait_stream(runtime.main)
    side.compute("stall", job.stall, _STALL_S)
    seen = side.compute("mean", torch.mean, source)
    del source
    # One of these takes the same block, unless it is held back.
    _ = [torch.zeros(_ELEMENTS, device=job.device) for _ in range(16)]
    runtime.join()
    return seen.result().item()
