"""Launches a user's command with the recorder attached. Its streams and signals stay its own."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from overlaptrace.profiling import in_job
from overlaptrace.profiling.emulation import launcher_variables
from overlaptrace.profiling.in_job.plan import EXIT_FILE, STOP_FILE, CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.held_back import GUARD_NOTICE, holding_back
from overlaptrace.profiling.launch.job import Job
from overlaptrace.profiling.launch.reports import (
    LOST_PEER,
    absent_ranks,
    by_rank,
    describe_exit,
    why_too_short,
)
from overlaptrace.profiling.launch.signals import BroadcastDetector
from overlaptrace.profiling.launch.supervisor import JobResult, Variant
from overlaptrace.profiling.launch.worktree import keep_job_files
from overlaptrace.support.errors import InputError, JobError
from overlaptrace.support.text import shorten

_STARTUP = Path(in_job.__file__).parent / "startup"
_NO_STEP_YET_S = 120
_NEVER_STEPPED = (
    "the script never stepped a torch.optim optimiser (a step inside torch.compile is not seen). "
    "Name what ends a step with --step-range or --step-module, give a time window with "
    "--duration, or mark steps with overlaptrace.capture."
)
_NEVER_ATTACHED = (
    "no Python process of the job imported torch with the recorder attached. It is attached "
    "through PYTHONPATH, which `python -E`, `python -I`, a container or a wrapper script can drop; "
    "with srun or mpirun, put `overlaptrace record` after the launcher."
)


def check_program(program: str) -> None:
    if shutil.which(program) is None:
        hint = " Put `python` before a script." if program.endswith(".py") else ""
        raise InputError.about(
            program, "not_found", f"no such program, or it is not executable.{hint}"
        )


class CommandLauncher:
    def __init__(self, plan: CapturePlan, say: Callable[[str], None]) -> None:
        self.shows_figures = True
        """True on one node of the job: that of the first profiled rank."""
        self._plan, self._say = plan, say
        self._said: set[str] = set()

    def start(
        self, variant: Variant, launch: int, plan: CapturePlan, scratch: Path, cleanup: ExitStack
    ) -> Job:
        self._folder, self._started_at = variant.folder.path, plan.started_at
        environment = {**os.environ, **variant.environment}
        search_path = [str(_STARTUP), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        if (worktree := variant.worktree) is not None:
            worktree.checkout.write(scratch)
            worktree.prepare(variant.folder.job_files(launch), self._say)
            cleanup.callback(keep_job_files, worktree.top, self._say)
        if plan.emulation is not None:
            environment |= launcher_variables(plan.emulation)
            self.say(GUARD_NOTICE)
            cleanup.enter_context(holding_back(scratch, self.say))
        self._passed_on: set[int] = set()
        self._broadcasts = BroadcastDetector(job_has_own_session=plan.nsys is not None)
        cleanup.callback(self._broadcasts.close)
        return Job(variant.command, environment, plan, scratch, folder=variant.working_folder)

    def watch(self, job: Job, reports: list[Report], signals: list[int], kept: bool) -> None:
        for number in signals:
            if not self._broadcasts.was_broadcast(number):
                job.send_signal(number)
                self._passed_on.add(number)
        if self._plan.stoppable and (code := job.poll()) and -code in self._passed_on:
            self._passed_on.remove(-code)
            job.send_signal(-code)  # A shell dies of it without passing it on.
        for report in reports:
            problem = report.problem and f"Gave up the capture: {report.problem}"
            for line in filter(None, [*report.notices, problem, absent_ranks(self._plan, report)]):
                self.say(line)
        if kept and all(report.outcome == "saved" for report in by_rank(reports).values()):
            self.say(f"The capture is saved in {self._folder.absolute()}.")
        is_late = time.time() - self._started_at > _NO_STEP_YET_S
        if is_late and self._plan.last_step and not any(report.steps_seen for report in reports):
            self.say(
                f"No step has been seen in {_NO_STEP_YET_S} s. If the job has no torch.optim "
                "optimiser, start again with --step-range, --step-module or --duration."
            )

    def abandon(self, job: Job) -> None:
        """Our own fault is no reason to kill a job. One that was to be stopped leaves unaided."""
        for name in (STOP_FILE, EXIT_FILE) if self._plan.stop else ():
            (job.scratch / name).touch()

    def say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)

    def check(self, job: Job, result: JobResult) -> None:
        if result.exit_code != 0 and not (result.interrupted and result.kept):
            if result.interrupted:
                raise KeyboardInterrupt
            for report in result.reports if self._plan.emulation else ():
                for note in report.notes:  # They may be why it failed.
                    self.say(note)
            left = f"Its capture is in {self._folder}." if result.kept else "Nothing was captured."
            raise JobError(f"the job {describe_exit(result.exit_code)}{_cause(result)}. {left}")
        ranked = [report for report in result.reports if report.rank is not None]
        chosen = self._plan.chosen_ranks(max((r.world_size or 0 for r in ranked), default=0))
        problem = next((r.problem for r in result.reports if r.problem), None)
        if not result.kept:
            if result.problem is not None:
                raise result.problem.reworded(f"nothing was captured: {result.problem}")
            if problem is not None:
                raise InputError(f"nothing was captured: {problem}", code="nothing_captured")
            elsewhere = chosen and all(report.outcome == "not_chosen" for report in ranked)
            if not (elsewhere or any(report.files for report in ranked)):
                raise InputError(
                    f"nothing was captured: {self._why_nothing_came(result)}",
                    code="nothing_captured",
                )
        self.shows_figures = any(report.rank == chosen[0] for report in ranked)

    def _why_nothing_came(self, result: JobResult) -> str:
        plan, reports = self._plan, result.reports
        if absent := next(filter(None, (absent_ranks(plan, each) for each in reports)), None):
            return absent
        if any(report.outcome == "capturing" for report in reports):
            return "the job ended during the capture, without the chance to save it. Capture less."
        if result.unattached is not None and not any(each.steps_seen for each in reports):
            return (
                f"the recorder could not be loaded in {result.unattached}. "
                "It needs Python 3.10 and torch 2, or later."
            )
        if not reports:
            return _NEVER_ATTACHED
        if too_short := why_too_short(plan, max(report.steps_seen for report in reports)):
            return too_short
        if plan.step_range is not None:
            return f"no record_function or NVTX range matched {plan.step_range!r}."
        if plan.step_module is not None:
            return f"no module of the class {plan.step_module} was called outside torch.compile."
        return _NEVER_STEPPED


def _cause(result: JobResult) -> str:
    """The first exception that ended a process which had stepped, or else any process."""
    failed = sorted((r for r in result.reports if r.error), key=lambda each: not each.steps_seen)
    errors = [each.error or "" for each in failed]
    own = [error for error in errors if not LOST_PEER.search(error) and "ChildFailed" not in error]
    return f" after {shorten(own[0].splitlines()[0], 320).rstrip('.')}" if own else ""
