"""Runs a job, and says what truly happened in it."""

import gc
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

from tests.simulator.engine import CALL, Engine, Row
from tests.simulator.host import Host
from tests.simulator.kineto import write_trace
from tests.simulator.machine import Machine


class Wait(NamedTuple):
    """A kernel or copy that could not start before one on another stream of its rank had ended.

    The two are given by their correlation ids. A wait for a stream that was itself waiting is
    followed through to the work behind it.
    """

    rank: int
    stream: int
    correlation: int
    on_stream: int
    on_correlation: int
    implied: bool
    """Stream order and the other waits would have held it back as long."""
    delay_ns: int
    """How long after it was otherwise ready the awaited work ended, or 0."""


@dataclass(frozen=True)
class Run:
    """Times are nanoseconds on one true clock, and cover only what the profiler recorded."""

    machine: Machine
    hosts: list[Host]

    @cached_property
    def rank_step_ns(self):
        """Each rank's mean step: from the first's start until the last, and its work, has ended."""
        means = []
        for host in self.hosts:
            steps = self.steps(host.rank)
            end = max([steps[-1][1], *(row.done.time for row in self.rows(host.rank))])
            means.append((end - steps[0][0]) / len(steps))
        return means

    @property
    def step_ns(self):
        return fmean(self.rank_step_ns)

    @property
    def steady_step_ns(self):
        """The mean time between the ends of steps on the GPU, which leaves out the run's start."""
        periods = []
        for host in self.hosts:
            rows = host.last_rows[-len(self.steps(host.rank)) :]
            periods.append((rows[-1].done.time - rows[0].done.time) / (len(rows) - 1))
        return fmean(periods)

    @cached_property
    def waits(self):
        found = []
        for host in self.hosts:
            recorded = set(self.rows(host.rank))
            found += [
                Wait(
                    host.rank,
                    row.stream,
                    row.call.correlation,
                    earlier.stream,
                    earlier.call.correlation,
                    implied,
                    max(0, earlier.done.time - row.ready),
                )
                for earlier, row, implied in host.dependencies
                if earlier in recorded
            ]
        return found

    @cached_property
    def clock_offsets_ns(self):
        """What each rank's trace adds to the true time."""
        random, most = (
            Random(f"{self.machine.seed} clocks"),
            round(1000 * self.machine.clock_skew_us),
        )
        return [random.randint(-most, most) for _ in self.hosts]

    def steps(self, rank):
        """The start and end of each step on the host."""
        host = self.hosts[rank]
        first = host.program[host.first_recorded][2].start
        return [(step.start, step.end) for step in host.steps if step.start >= first]

    def rows(self, rank):
        """Kernels and copies in order of launch, with `name`, `stream`, `start` and `done.time`."""
        host = self.hosts[rank]
        calls = (span for _, action, span in host.program[host.first_recorded :] if action == CALL)
        return [command for call in calls for command in call.commands if type(command) is Row]

    def write(self, folder, *, waits="recorded", ranks=None, seq=True, compress=False):
        """Writes a trace for each of `ranks`, by default all, and returns the folder.

        `waits` is "recorded", "stream" (which stream waited, but not for what, as from CUDA 12.9)
        or "none" (the profiler's default). Without `seq`, collectives carry no number.
        """
        if waits not in ("recorded", "stream", "none"):
            raise ValueError(f"no such way to record waits: {waits!r}")
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(len(self.hosts)) if ranks is None else ranks:
            path = folder / f"rank{rank}.pt.trace.json{'.gz' * compress}"
            write_trace(path, self.hosts[rank], self.clock_offsets_ns[rank], waits, seq)
        return folder


def run_programs(machine, program):
    """Runs `program(host)` on every rank."""
    if machine.queues not in ("many", "one", "serial"):
        raise ValueError(f"no such kind of queues: {machine.queues!r}")
    if machine.slowdown_mode not in ("at_start", "while_covered"):
        raise ValueError(f"no such mode of slowdown: {machine.slowdown_mode!r}")
    hosts = [Host(machine, rank) for rank in range(machine.ranks)]
    # Nothing becomes garbage here, and looking for some would take half of a large job's time.
    gc.disable()
    try:
        for host in hosts:
            program(host)
        Engine(machine).run(hosts)
    finally:
        gc.enable()
    return Run(machine, hosts)


def simulate(job, *, profiled=True):
    """Runs a job. One that is not `profiled` pays nothing for the profiler."""
    job = job if profiled else replace(job, profiler_us=0)
    return run_programs(job, job.program)
