"""Captures a small `mtp-1f1b`: a trace in which compute waits for communication."""

from gpu_check.cases import CAPTURED_STEPS, CASES
from gpu_check.jobs.capture import capture
from gpu_check.jobs.job import Job
from gpu_check.jobs.outcomes import build


def main(job: Job) -> str:
    (case,) = CASES["mtp-1f1b"]
    with job.process_group(), build(case, "reordered", job.device) as step:
        step()
        job.barrier()
        _, categories = capture(job, step, CAPTURED_STEPS, job.traces / "trace-mtp-1f1b")
    return f"{categories.total()} events on rank 0, of which {categories['kernel']} are kernels"
