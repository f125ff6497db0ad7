"""A discrete-event model of multi-GPU CUDA jobs, which writes torch.profiler traces.

It shares no code with overlaptrace, so it can judge a prediction: run a job, predict a change from
its traces, then run the changed job.

    job = DDP(ranks=4, slow_loader={2: 5.0})
    run = simulate(job)
    run.write(folder, waits="none")
    gain_ns = run.step_ns - simulate(replace(job, slow_loader={})).step_ns

Nothing here ran on a GPU. Transfers do not share a link's rate, collectives of one communicator
on different streams can run at once, and kernels never wait for SMs.
"""

from tests.simulator.host import Group, Host
from tests.simulator.jobs import DDP, FSDP, Pipeline, Serving, TensorParallel
from tests.simulator.machine import Machine
from tests.simulator.run import Run, Wait, run_programs, simulate
from tests.simulator.training import Job

__all__ = [
    "DDP",
    "FSDP",
    "Group",
    "Host",
    "Job",
    "Machine",
    "Pipeline",
    "Run",
    "Serving",
    "TensorParallel",
    "Wait",
    "run_programs",
    "simulate",
]
