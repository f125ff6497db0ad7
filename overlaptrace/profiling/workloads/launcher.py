"""Starts a workload's ranks, relays their output, and notices a hang."""

import os
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.held_back import holding_back
from overlaptrace.profiling.launch.job import Job
from overlaptrace.profiling.launch.processes import is_running, same_imports
from overlaptrace.profiling.launch.reports import Tail
from overlaptrace.profiling.launch.signals import STOP_SIGNALS
from overlaptrace.profiling.launch.supervisor import JobResult, Variant
from overlaptrace.profiling.workloads import failures, node
from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.profiling.workloads.display import RunDisplay
from overlaptrace.profiling.workloads.plan import SETUP_FILE, Setup
from overlaptrace.support.errors import JobError

_LOG = "launcher.log"
_EXIT_CODE = re.compile(node.EXIT_LINE.format(pid=r"(\d+)", code=r"(-?\d+)"))
_STACK_DUMP_S = 0.5


class WorkloadLauncher:
    def __init__(
        self, setup: Setup, cluster: OneNode, display: RunDisplay, timeout_s: float
    ) -> None:
        self._setup, self._cluster, self._display = setup, cluster, display
        self._timeout_s = timeout_s

    def start(
        self, variant: Variant, launch: int, plan: CapturePlan, scratch: Path, cleanup: ExitStack
    ) -> Job:
        store = self._cluster.store_address(f"{variant.name}/{launch}")
        setup = replace(self._setup, variant=variant.name, store=store)
        (scratch / SETUP_FILE).write_bytes(msgspec.json.encode(setup))
        self._outputs: dict[int, Tail] = {}
        self._latest_ns, self._moved_at = 0, time.monotonic()
        # torch.set_num_threads does not hold on the threads that stand in for streams.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **same_imports()}
        if self._cluster.rank_variables is None:
            command = [sys.executable, "-m", node.__name__, str(setup.world_size)]
            environment |= _one_node_variables()
        else:
            command = list(node.RANK_COMMAND)
            environment |= self._cluster.rank_variables
        if plan.emulation is not None:
            cleanup.enter_context(holding_back(scratch, self.say))
        return Job(command, environment, plan, scratch, log=scratch / _LOG)

    def watch(self, job: Job, reports: list[Report], signals: list[int], kept: bool) -> None:
        if set(signals) & {*STOP_SIGNALS, signal.SIGQUIT}:
            raise KeyboardInterrupt
        self._relay_output(job, reports, to_the_end=job.poll() is not None)
        if reports and reports[-1].time_ns != self._latest_ns:
            self._latest_ns, self._moved_at = reports[-1].time_ns, time.monotonic()
            slowest = min(reports, key=lambda report: report.steps_seen)
            self._display.progress(slowest.phase or "starting", slowest.steps_seen)
        elif time.monotonic() - self._moved_at > self._timeout_s:
            stuck = [report for report in reports if is_running(report.pid)]
            for report in stuck:
                with suppress(ProcessLookupError):
                    os.kill(report.pid, signal.SIGUSR1)
            time.sleep(_STACK_DUMP_S)
            raise failures.hang(stuck, self._timeout_s, job.scratch)
        if not any(report.error for report in reports):
            self._cluster.check()

    def abandon(self, job: Job) -> None:
        job.end()  # A workload saves nothing.

    def check(self, job: Job, result: JobResult) -> None:
        ranks = result.reports
        if result.exit_code == 0 and ranks and all(each.phase == failures.DONE for each in ranks):
            if result.problem is not None:
                raise result.problem
            return
        log = (job.scratch / _LOG).read_text(errors="replace")
        exit_codes = {int(pid): int(code) for pid, code in _EXIT_CODE.findall(log)}
        if self._cluster.rank_variables is not None:
            exit_codes = {each.pid: result.exit_code for each in ranks}
        if not ranks or not exit_codes.keys() <= {each.pid for each in ranks}:
            raise JobError(f"the ranks could not be started:\n{log[-4000:]}".strip())
        raise failures.crash(ranks, exit_codes, job.scratch)

    def say(self, line: str) -> None:
        self._display.say(line)

    def _relay_output(self, job: Job, reports: list[Report], *, to_the_end: bool) -> None:
        for rank in sorted(report.rank or 0 for report in reports):
            output = self._outputs.setdefault(rank, Tail(job.scratch / f"{rank}.output"))
            for line in output.lines(to_the_end=to_the_end):
                self._display.output(rank, line.decode(errors="replace"))


def _one_node_variables() -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
