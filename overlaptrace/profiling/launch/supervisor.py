"""Runs one launch of a variant, from the start of its job to its place in the run folder."""

import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import UNATTACHED_FILE, Report
from overlaptrace.profiling.launch.ending import TERMINATE_S, Ending
from overlaptrace.profiling.launch.job import Job
from overlaptrace.profiling.launch.peers import Peers
from overlaptrace.profiling.launch.reports import ReportReader
from overlaptrace.profiling.launch.signals import JOB_SIGNALS, STOP_SIGNALS, handling_signals
from overlaptrace.profiling.launch.stopping import StopRule, is_at_work
from overlaptrace.profiling.launch.worktree import Worktree
from overlaptrace.profiling.launch.writer import LaunchWriter
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import Manifest
from overlaptrace.support.errors import InputError

_POLL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str
    folder: RunFolder
    manifest: Manifest
    command: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    """What is added to this process's own."""
    working_folder: Path | None = None
    worktree: Worktree | None = None
    has_secrets: bool = False
    """Whether its command or swept values seem to hold one."""


@dataclass(frozen=True, kw_only=True)
class JobResult:
    exit_code: int
    """0 also for a job that was stopped on purpose."""
    interrupted: bool
    reports: list[Report]
    kept: bool
    """Whether the run folder has traces of this launch already."""
    problem: InputError | None
    """Why the run folder could not be written."""
    unattached: str | None
    """A Python of the job that could not load the recorder, and why."""


class Launcher(Protocol):
    """What differs between a user's command and a workload."""

    def start(
        self, variant: Variant, launch: int, plan: CapturePlan, scratch: Path, cleanup: ExitStack
    ) -> Job: ...

    def watch(self, job: Job, reports: list[Report], signals: list[int], kept: bool) -> None:
        """Called often, with the signals that have come since. Raising abandons the job."""

    def abandon(self, job: Job) -> None:
        """Nothing will follow the job any longer, because of an exception."""

    def check(self, job: Job, result: JobResult) -> None:
        """Raises if the launch has failed."""

    def say(self, line: str) -> None: ...


def run_launch(
    variant: Variant,
    launch: int,
    plan: CapturePlan,
    launcher: Launcher,
    workspace: Path,
    *,
    is_repeated: bool,
) -> JobResult:
    """A lone launch is in the folder as soon as it is saved; a repeated one whole or not at all."""
    plan = replace(plan, started_at=time.time())
    writer = LaunchWriter(variant.folder, launch, variant.manifest, plan)
    signals: list[int] = []
    with ExitStack() as cleanup:
        # Signals are only noted, so that not even a second Ctrl-C cuts the clean-up short.
        cleanup.enter_context(handling_signals(signals.append, JOB_SIGNALS))
        temporary = tempfile.TemporaryDirectory(dir=workspace, ignore_cleanup_errors=True)
        scratch = Path(cleanup.enter_context(temporary))
        plan.write(scratch)
        cleanup.callback(writer.export_reports, launcher.say, variant.has_secrets)
        cleanup.callback(writer.release)
        job = launcher.start(variant, launch, plan, scratch, cleanup)
        result = _Supervisor(job, plan, writer, launcher, signals, is_repeated=is_repeated).run()
        if is_repeated and result.interrupted:
            raise KeyboardInterrupt
        launcher.check(job, result)
        if is_repeated:
            writer.update(result.reports, publish=False, succeeded=True)
            writer.wait_for_other_nodes(lambda claim: claim.stage == "succeeded")
            writer.check_other_nodes()
            writer.update(result.reports, publish=True, succeeded=True)
            if writer.problem is not None:
                raise writer.problem
        writer.release()
        writer.wait_for_other_nodes(lambda claim: claim.published)
    if is_repeated and set(signals) & set(STOP_SIGNALS):
        raise KeyboardInterrupt
    return result


class _CtrlCError(Exception):
    """The user has chosen not to wait for the job."""


class _Supervisor:
    """Follows a job until it has ended, and stops it if the plan says so."""

    def __init__(
        self,
        job: Job,
        plan: CapturePlan,
        writer: LaunchWriter,
        launcher: Launcher,
        signals: list[int],
        *,
        is_repeated: bool,
    ) -> None:
        self._job, self._plan, self._writer, self._launcher = job, plan, writer, launcher
        self._signals, self._handled = signals, 0
        self._is_repeated = is_repeated
        self._reader, self._rule = ReportReader(job.scratch), StopRule(plan, writer)
        self._ending = Ending(job.processes, self._look_again, launcher.say)
        self._reports: list[Report] = []

    def run(self) -> JobResult:
        job = self._job
        try:
            exit_code = self._follow()
        except _CtrlCError:
            job.end()
            exit_code = -signal.SIGINT
        except BaseException:
            self._launcher.abandon(job)
            raise
        finally:
            job.wait()
        unattached = job.scratch / UNATTACHED_FILE
        return JobResult(
            exit_code=exit_code,
            interrupted=self._is_interrupted,
            reports=self._reports,
            kept=bool(self._writer.files),
            problem=self._writer.problem,
            unattached=unattached.read_text() if unattached.exists() else None,
        )

    @property
    def _is_interrupted(self) -> bool:
        return any(number in STOP_SIGNALS for number in self._signals)

    def _follow(self) -> int:
        """Returns the job's exit code, or 0 if it was stopped on purpose."""
        job, plan = self._job, self._plan
        on_purpose = has_stopped = False
        while True:
            exit_code = job.poll()
            reports = self._look()
            if not has_stopped and plan.stop and self._rule.is_due(reports):
                on_purpose = has_stopped = True
                self._stop(reports)
                continue
            if exit_code is not None and not plan.stoppable:
                break
            if not has_stopped and exit_code and any(map(is_at_work, reports)):
                has_stopped = True  # Their launcher has failed.
                if not self._is_interrupted:
                    self._ending.stop(Peers())
            # What is left would disturb the next launch.
            is_over = (has_stopped or exit_code is not None) and self._ending.is_over()
            if is_over and exit_code is not None:
                break
            time.sleep(_POLL_S)
        if self._is_repeated and not plan.stoppable:
            job.end(TERMINATE_S)
        # The ranks of another node may have been let go first, which can break those of this one.
        was_let_go = any(report.paused for report in reports) and self._rule.is_done(reports)
        return 0 if on_purpose or was_let_go else exit_code

    def _stop(self, reports: list[Report]) -> None:
        self._launcher.say("Stopping the job. To whatever started it, it will look interrupted.")
        peers = Peers()
        # Else there are no other nodes, or they do not know of the stop.
        if not (self._plan.emulation or self._rule.is_hopeless(reports)):
            ranks = {report.rank for report in reports if report.rank is not None}
            world_size = max(report.world_size or 0 for report in reports)
            peers = Peers(self._writer.meeting_place, len(ranks), world_size)
        self._ending.stop(peers)

    def _look(self) -> list[Report]:
        """Takes in the job's reports and this process's signals."""
        self._reports = self._reader.read()
        self._writer.update(self._reports, publish=not self._is_repeated)
        new = self._signals[self._handled :]
        self._handled += len(new)
        is_final = self._ending.has_offered_ctrl_c or self._signals.count(signal.SIGINT) > 1
        if self._plan.stoppable and signal.SIGINT in new and is_final:
            raise _CtrlCError
        self._launcher.watch(self._job, self._reports, new, bool(self._writer.files))
        return self._reports

    def _look_again(self) -> list[Report]:
        time.sleep(_POLL_S)
        return self._look()
