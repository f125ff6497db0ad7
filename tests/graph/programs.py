"""Small jobs for the simulator, whose times can be worked out by hand.

Kernels take whole milliseconds and the link carries a megabyte in one. The machine's own delays
are microseconds, so they vanish within `ms`'s tolerance.
"""

from dataclasses import replace

import pytest

import overlaptrace
from overlaptrace.analysis.costs.slowdown import Slowdown
from overlaptrace.api import load_simulation
from tests.simulator import Machine, run_programs
from tests.simulator.distributed import ProcessGroup

MACHINE = Machine(
    ranks=2,
    jitter=0,
    link_gb_s=1,
    link_latency_us=10,
    call_us=1,
    launch_latency_us=2,
    kernel_gap_us=1,
    event_latency_us=2,
    wake_latency_us=2,
)
IN_PROCESS = {"cache": False, "jobs": 1}
MB = 1_000_000


def ms(value, within=0.1):
    """Equals a time in nanoseconds."""
    return pytest.approx(value * 1e6, abs=within * 1e6)


def kernel(host, name, time_ms):
    host.launch(name, 1000 * time_ms)


def run_steps(step, steps=2, **machine):
    """Runs `step(host, world)` on every rank. The host waits for the GPU at the end of each."""

    def program(host):
        world = ProcessGroup(host, host.world)
        for number in range(steps):
            with host.step(f"ProfilerStep#{number}"):
                step(host, world)
                host.synchronize()

    return run_programs(replace(MACHINE, **machine), program)


def graph_of(path, **options):
    """The graph of a job on a machine where overlap is free, which its trace seldom shows."""
    graph = load_simulation(path, settings=IN_PROCESS, **options)
    graph.slowdown = Slowdown(loss=0, doubt=0, is_measured=True, by_category={})
    return graph


def gain(graph, **changes):
    return overlaptrace.predict(graph, **changes).gain_ns


def reducing(host, world):
    """20 ms: `produce` 10, then an all-reduce of 8 beside `beside` 3, then `consume` 2."""
    with host.range("layer 1"):
        kernel(host, "produce", 10)
    with host.range("gradients"):
        reduced = world.collective("all_reduce", 8 * MB, async_op=True)
    with host.range("layer 2"):
        kernel(host, "beside", 3)
    host.wait(reduced)
    kernel(host, "consume", 2)


def late(host, world):
    """25 ms: rank 1 first spends 5 in `load`."""
    with host.range("load"):
        host.work(5000 * (host.rank == 1))
    reducing(host, world)


def badly_ordered(host, world):
    """26 ms: `unrelated` takes 6, which would fit beside the all-reduce but for 1."""
    kernel(host, "unrelated", 6)
    reducing(host, world)
