"""A discrete-event model of multi-GPU CUDA jobs, which writes torch.profiler traces.

It shares no code with overlaptrace, so it can judge a prediction: run a job, predict a change from
its traces, then run the changed job.

    job = DDP(ranks=4, slow_loader={2: 5.0})
    run = simulate(job)
    run.write(folder, waits="none")
    gain_ns = run.step_ns - simulate(replace(job, slow_loader={})).step_ns

Nothing here ran on a GPU. Transfers do not share a link's rate, compute does not slow them, and
kernels never wait for SMs.
"""

from tests.simulator.host import Group, Host
from tests.simulator.jobs.batch_norm import BatchNorm
from tests.simulator.jobs.compiled import Compiled, Graphed
from tests.simulator.jobs.data_parallel import DDP, GradientHooks, ZeRO
from tests.simulator.jobs.fsdp import FSDP
from tests.simulator.jobs.pipeline import Pipeline
from tests.simulator.jobs.ring_attention import RingAttention
from tests.simulator.jobs.serving import Serving
from tests.simulator.jobs.tensor_parallel import TensorParallel
from tests.simulator.machine import Machine
from tests.simulator.run import Run, Wait, run_programs, simulate
from tests.simulator.training import Job

__all__ = [
    "DDP",
    "FSDP",
    "BatchNorm",
    "Compiled",
    "GradientHooks",
    "Graphed",
    "Group",
    "Host",
    "Job",
    "Machine",
    "Pipeline",
    "RingAttention",
    "Run",
    "Serving",
    "TensorParallel",
    "Wait",
    "ZeRO",
    "run_programs",
    "simulate",
]
