"""Ends a user's job without cutting off what it is saving.

Nothing is killed for taking long. Only ranks that wait for ever in a collective are, and a job
that has done nothing at all for minutes. The rest is left to the user's Ctrl-C.
"""

import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import psutil

from overlaptrace.profiling.in_job.plan import EXIT_FILE, STOP_FILE
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.activity import Activity, file_being_saved, is_connected
from overlaptrace.profiling.launch.launchers import interrupting_signal
from overlaptrace.profiling.launch.peers import Peers
from overlaptrace.profiling.launch.processes import (
    JobProcesses,
    is_running,
    outermost,
    program_of,
    send,
)
from overlaptrace.support.text import shorten

TERMINATE_S = 10
_HANG_S = 30
_IDLE_S = 300
_NOTICE_S = 3
# How long a rank gets to come to the end of a step, beyond three steps' time.
_NEXT_STEP_S = 10
# How long what has been told to exit may do nothing, before its own launcher is told too.
_EXIT_S = 60
_STALE_NS = 3 * 10**9
# These run until they are ended, and have nothing to save.
_MONITORS = {"sleep", "watch", "top", "vmstat", "iostat", "tensorboard"}
_MONITORS |= {"nvidia-smi", "dcgmi", "rocm-smi", "amd-smi"}

_Ranks = Mapping[psutil.Process, Report]


class Ending:
    """`look` waits a moment, and returns the job's latest reports. It may raise to give up."""

    def __init__(
        self, processes: JobProcesses, look: Callable[[], list[Report]], say: Callable[[str], None]
    ) -> None:
        self._processes, self._look, self._say = processes, look, say
        self._activity = Activity()
        self._waiting_since: float | None = None
        self._named: set[object] = set()

    @property
    def has_offered_ctrl_c(self) -> bool:
        return bool(self._named)

    def stop(self, peers: Peers) -> None:
        """Has the ranks leave their scripts, and then interrupts whatever started them."""
        (self._processes.scratch / STOP_FILE).touch()
        try:
            hung = self._let_ranks_leave(peers)
            while True:
                peers.tell(leaving=False, busy=False)
                if not peers.are_leaving():
                    break
                self._waiting_for([], what="the ranks on other nodes")
                self._look()
            self._interrupt_launchers(hung)
        finally:
            peers.close()
            self._waiting_since = None

    def is_over(self) -> bool:
        """Whether nothing is left of the job. To be asked again and again until it is."""
        left = self._processes.running()
        monitors = {each for each in outermost(left) if program_of(each) in _MONITORS}
        send(monitors, signal.SIGTERM)
        if awaited := outermost(left - monitors):
            self._waiting_for(awaited, what="what the job left running: ")
        if left and self._is_idle(left):
            self._processes.end(TERMINATE_S)
        return not left

    def _let_ranks_leave(self, peers: Peers) -> set[psutil.Process]:
        """Returns those that never will."""
        began = progress_at = time.monotonic()
        signalled: set[psutil.Process] = set()
        ranks_activity = Activity()
        while True:
            reports = self._look()
            running = self._processes.running()
            ranks = _ranks(running, reports)
            leaving = {each: report for each, report in ranks.items() if report.progress != "left"}
            if not leaving:
                return set()
            for process, report in leaving.items():
                if process not in signalled and self._needs_a_signal(process, report, began):
                    signalled.add(process)
                    send([process], report.stop_signal or 0)
            is_busy = not all(map(_is_blocked, leaving.values())) or self._are_saving(leaving)
            peers.tell(leaving=True, busy=is_busy)
            peers_are_busy = peers.are_busy()
            if is_busy or peers_are_busy:
                progress_at = time.monotonic()
            pids = {each.pid for each, report in ranks.items() if report.blocked_s}
            stuck_s = min(time.monotonic() - progress_at, *(r.blocked_s for r in leaving.values()))
            # Ranks that are all there and all computing may be gathering a large checkpoint.
            is_hopeless = ranks_activity.idle_s(leaving, pids) > _HANG_S
            is_hopeless |= len(leaving) < len(ranks) or peers.some_have_left()
            if stuck_s >= _HANG_S and is_hopeless:
                names = self._describe(_by_rank(leaving), leaving)
                self._say(f"Ending what has hung in a collective for {_HANG_S} s: {names}.")
                return set(leaving)
            if not peers_are_busy and self._is_idle(running, pids):
                return set(leaving)
            self._waiting_for(_by_rank(leaving), leaving)

    def _needs_a_signal(self, process: psutil.Process, report: Report, asked_at: float) -> bool:
        """A rank leaves by itself at the end of a step, but a server may have none."""
        if report.progress != "working" or report.stop_signal is None or report.blocked_s:
            return False
        patience_s = _NEXT_STEP_S + 3 * (report.profiled_step_ns or 0) / 1e9
        is_late = not report.steps_seen or time.monotonic() - asked_at > patience_s
        return is_late and not self._are_saving([process])

    def _launchers(self) -> list[psutil.Process]:
        """What started the ranks, the innermost first."""
        reports, running = self._look(), self._processes.running()
        ranks = _ranks(running, reports).keys()
        depths = dict.fromkeys(self._processes.first(), 0)
        for rank in ranks:
            with suppress(psutil.Error):
                parents = [each for each in reversed(rank.parents()) if each in running]
                depths |= {parent: depth for depth, parent in enumerate(parents)}
        return sorted(depths.keys() - ranks, key=depths.__getitem__, reverse=True)

    def _interrupt_launchers(self, hung: set[psutil.Process]) -> None:
        """Each stands still until what it started has ended, so that it cannot kill or go on."""
        launchers = self._launchers()
        while saving := [each for each in launchers if self._are_saving([each])]:
            self._waiting_for(saving)
            self._look()
        ranks = list(_ranks(self._processes.running(), self._look()))
        send(launchers, signal.SIGSTOP)
        try:
            send(hung, signal.SIGKILL)
            (self._processes.scratch / EXIT_FILE).touch()
            self._wait_for_exit(ranks)
            for launcher in launchers:
                send([launcher], interrupting_signal(launcher))
                send([launcher], signal.SIGCONT)
                if launcher != launchers[-1]:
                    self._wait_for_exit([launcher])
        finally:
            send(launchers, signal.SIGCONT)

    def _wait_for_exit(self, processes: list[psutil.Process]) -> None:
        """Gives up on those that do nothing, as when a launcher that stands still must relay."""
        activity = Activity()
        while processes := list(filter(is_running, processes)):
            if activity.idle_s(_without_monitors(self._processes.running())) > _EXIT_S:
                return
            self._waiting_for(processes)
            self._look()

    def _are_saving(self, processes: Iterable[psutil.Process]) -> bool:
        return any(file_being_saved(each, self._processes.scratch) for each in processes)

    def _is_idle(self, processes: set[psutil.Process], reporting: Iterable[int] = ()) -> bool:
        watched = _without_monitors(processes)
        if self._activity.idle_s(watched, set(reporting)) <= _IDLE_S:
            return False
        if self._are_saving(watched) or any(map(is_connected, watched)):
            return False
        self._say(f"Ending the job: it has not computed, read or written for {_IDLE_S} s.")
        return True

    def _describe(self, processes: Iterable[psutil.Process], ranks: _Ranks | None = None) -> str:
        described = []
        for process in processes:
            rank = ranks[process].rank if ranks else None
            name = program_of(process) if rank is None else f"rank {rank}"
            file = file_being_saved(process, self._processes.scratch)
            described.append(f"{name} (process {process.pid}{f', writing {file}' if file else ''})")
        return ", ".join(described)

    def _waiting_for(
        self, processes: Sequence[psutil.Process], ranks: _Ranks | None = None, *, what: str = ""
    ) -> None:
        """Says so once the wait has lasted a while, and again now and then for something new."""
        now, subjects = time.monotonic(), set[object](processes) or {what}
        self._waiting_since = self._waiting_since or now
        patience_s = _NOTICE_S * (10 if self._named else 1)
        if not subjects <= self._named and now - self._waiting_since >= patience_s:
            self._named |= subjects
            self._waiting_since = now
            self._say(
                f"Waiting for {shorten(what + self._describe(processes, ranks), 400)}. Ctrl-C ends "
                "the job at once, and cuts off whatever it is saving."
            )


def _ranks(running: set[psutil.Process], reports: Iterable[Report]) -> _Ranks:
    by_pid = {report.pid: report for report in reports if report.is_rank}
    return {each: by_pid[each.pid] for each in running if each.pid in by_pid}


def _without_monitors(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [each for each in processes if program_of(each) not in _MONITORS]


def _by_rank(ranks: _Ranks) -> list[psutil.Process]:
    """Those that hold up the others first."""
    return sorted(ranks, key=lambda each: (ranks[each].blocked_s > 0, ranks[each].rank or 0))


def _is_blocked(report: Report) -> bool:
    """A rank that no longer reports is in a call that holds the GIL, as no collective does."""
    return report.blocked_s > 0 and time.time_ns() - report.time_ns < _STALE_NS
