"""Runs one launch of a variant, from the start of its job to its place in the run folder."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from overlaptrace.profiling.in_job.checkout import Checkout
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import UNATTACHED_FILE, Report
from overlaptrace.profiling.launch.job import TERMINATE_S, Job
from overlaptrace.profiling.launch.reports import ReportReader
from overlaptrace.profiling.launch.signals import JOB_SIGNALS, STOP_SIGNALS, handling_signals
from overlaptrace.profiling.launch.stopping import JobStopper
from overlaptrace.profiling.launch.writer import LaunchWriter
from overlaptrace.runs.folder import Manifest, RunFolder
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
    checkout: Checkout | None = None


@dataclass(frozen=True, kw_only=True)
class JobResult:
    exit_code: int
    """0 also for a job that was stopped on purpose."""
    interrupted: bool
    reports: list[Report]
    kept: bool
    """Whether the run folder has traces of this launch already."""
    problem: str | None
    """Why the run folder could not be written."""
    unattached: str | None
    """A Python of the job that could not load the recorder, and why."""


class Launcher(Protocol):
    """What differs between a user's command and a workload."""

    def start(
        self, variant: Variant, launch: int, plan: CapturePlan, scratch: Path, cleanup: ExitStack
    ) -> Job: ...

    def watch(self, job: Job, reports: list[Report], signals: list[int], kept: bool) -> None:
        """Called often, with the signals that have come since. Raising ends the job."""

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
        cleanup.callback(writer.export_reports, launcher.say)
        cleanup.callback(writer.release)
        job = launcher.start(variant, launch, plan, scratch, cleanup)
        result = _supervise(job, plan, writer, launcher, signals, is_repeated=is_repeated)
        if is_repeated and result.interrupted:
            raise KeyboardInterrupt
        launcher.check(job, result)
        if is_repeated:
            writer.update(result.reports, publish=False, succeeded=True)
            writer.wait_for_other_nodes(lambda claim: claim.stage == "succeeded")
            writer.check_other_nodes()
            writer.update(result.reports, publish=True, succeeded=True)
            if writer.problem is not None:
                raise InputError(writer.problem)
        writer.release()
        writer.wait_for_other_nodes(lambda claim: claim.published)
    if is_repeated and set(signals) & set(STOP_SIGNALS):
        raise KeyboardInterrupt
    return result


def _supervise(
    job: Job,
    plan: CapturePlan,
    writer: LaunchWriter,
    launcher: Launcher,
    signals: list[int],
    *,
    is_repeated: bool,
) -> JobResult:
    reader, stopper = ReportReader(job.scratch), JobStopper(plan, writer)
    handled = 0
    try:
        while True:
            exit_code = job.poll()
            reports = reader.read()
            writer.update(reports, publish=not is_repeated)
            new_signals = signals[handled:]
            handled += len(new_signals)
            launcher.watch(job, reports, new_signals, bool(writer.files))
            if exit_code is not None:
                break
            if plan.stop and not stopper.stopped:
                stopper.poll(job, reports)
            if (is_repeated or plan.stop) and sum(n in STOP_SIGNALS for n in signals) > 1:
                job.end()
            time.sleep(_POLL_S)
        if is_repeated or plan.stop:
            job.end(TERMINATE_S)  # What is left would disturb the next launch.
    except BaseException:
        job.end()
        raise
    finally:
        job.wait()
    # The ranks of another node may have been let go first, which can break those of this one.
    was_let_go = any(report.paused for report in reports) and stopper.is_done(reports)
    unattached = job.scratch / UNATTACHED_FILE
    return JobResult(
        exit_code=0 if stopper.stopped or was_let_go else exit_code,
        interrupted=any(number in STOP_SIGNALS for number in signals),
        reports=reports,
        kept=bool(writer.files),
        problem=writer.problem,
        unattached=unattached.read_text() if unattached.exists() else None,
    )
