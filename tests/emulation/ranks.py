"""Runs a function as an emulated rank, in a process of its own. It needs only torch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist

from overlaptrace.profiling.in_job.emulation.plan import EmulationPlan, GroupTimes, LinkTimes
from overlaptrace.profiling.in_job.emulation.start import Emulator

LATENCY_NS = 10_000
notes = []
"""In the rank's process: what the emulator has noted."""

_PASSES = {
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), 1),
    "all_reduce": 2,
}


def plan_at(bytes_per_s, world_size, rank=0, channels=24):
    """A link of one bus bandwidth and latency. The link model itself needs more than torch."""

    def group(ranks):
        factors = dict.fromkeys(("broadcast", "reduce", "send_recv", "barrier"), 1)
        factors |= {name: passes * (ranks - 1) / ranks for name, passes in _PASSES.items()}
        times = {name: [LATENCY_NS, LATENCY_NS + 1e9 * own] for name, own in factors.items()}
        return GroupTimes(
            ranks=ranks, nodes=1, channels=channels, sizes=[0, bytes_per_s], times_ns=times
        )

    groups = list(map(group, range(2, world_size + 1)))
    link = LinkTimes(name=f"{bytes_per_s / 1e9:g}GB/s", gpus_per_node=world_size, groups=groups)
    return EmulationPlan(
        world_size=world_size, rank=rank, link=link, axis_links={}, axis_pattern="(?P<tp>mesh_tp)"
    )


def run_emulated(function, plan, *args, device="cpu", alone=False):
    """Returns module-level `function(torch_device, *args)`. With `alone` the process is new."""
    if not alone:
        return _shared_process().submit(_run, function, plan, args, device).result()
    with _new_process() as process:
        return process.submit(_run, function, plan, args, device).result()


def _new_process():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.workloads.ranks", "torch._dynamo"])
    return ProcessPoolExecutor(1, mp_context=context)


_shared_process = cache(_new_process)


@cache
def emulator():
    return Emulator(plan_at(1e9, 2), notes.append)


def _run(function, plan, args, device):
    notes.clear()
    variables = {"RANK": str(plan.rank), "WORLD_SIZE": str(plan.world_size), "LOCAL_RANK": "0"}
    os.environ.update(variables)
    with mock.patch.multiple(emulator(), _plan=plan, _noted=set(), _axes_seen=set()):
        dist.init_process_group("nccl")
        try:
            return function(torch.device("cuda:0" if device == "cuda" else "cpu"), *args)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
