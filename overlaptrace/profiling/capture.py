"""`overlaptrace.capture`: profiles part of a training or serving loop from inside it."""

import logging
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from overlaptrace.parsers.nsight.binary import find_nsys
from overlaptrace.profiling.in_job.plan import CaptureError, CapturePlan, ProfilerName
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.reports import absent_ranks, why_too_short
from overlaptrace.profiling.launch.writer import LaunchWriter
from overlaptrace.profiling.options import capture_plan, manifest_settings
from overlaptrace.profiling.provenance import git_commit
from overlaptrace.profiling.redaction import seem_to_hold_a_secret
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import Manifest
from overlaptrace.support.errors import InputError

if TYPE_CHECKING:
    from overlaptrace.profiling.in_job.recorder import Recorder

_BLOCK = "the block of overlaptrace.capture"
# The module through which `record` has attached itself to this process, if it has.
_ATTACHED = "_overlaptrace_in_job.attach"
_log = logging.getLogger("overlaptrace")


class Capture:
    """What `with overlaptrace.capture(...)` gives."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def step(self) -> None:
        """Marks the end of one step and the start of the next."""
        self._recorder.step()


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    profiler: ProfilerName = "torch",
    ranks: Iterable[int] | None = None,
    skip: int | None = None,
    steps: int | None = None,
    delay: float | None = None,
    duration: float | None = None,
    sync_events: bool | None = None,
    stacks: bool = False,
) -> Iterator[Capture]:
    """Captures `steps` steps (default 8) after the first `skip` (default 5) into `folder`.

    Or captures `duration` seconds, `delay` seconds from now, whether or not steps are marked.
    Every rank passes the same arguments; `ranks` chooses those that are profiled.
    `stacks` records modules and Python stacks too, which slows the host.

    Unusable arguments raise InputError. Any other failure is logged, and the job goes on.
    """
    plan = capture_plan(
        profiler=profiler,
        nsys=None,
        sync_events=sync_events,
        stacks=stacks,
        ranks=ranks,
        skip=skip,
        steps=steps,
        delay=delay,
        duration=duration,
    )
    import torch  # noqa: F401 - under `record`, this import attaches the recorder

    with ExitStack() as cleanup:
        attached = sys.modules[_ATTACHED].hand_over() if _ATTACHED in sys.modules else None
        recorder = attached or _own_recorder(Path(folder).absolute(), plan, cleanup)
        try:
            yield Capture(recorder)
        finally:
            recorder.close()
            if recorder.report.outcome == "waiting":
                recorder.give_up(
                    why_too_short(recorder.plan, recorder.report.steps_seen, _BLOCK)
                    or "step() was never called. Call it after each step, or give a duration."
                )


def _own_recorder(folder: Path, plan: CapturePlan, cleanup: ExitStack) -> "Recorder":
    """A recorder whose reports go straight to the run folder, with no `record` between."""
    from overlaptrace.profiling.in_job.recorder import Recorder

    no_nsys = None
    try:
        nsys = find_nsys(None, "the nsight profiler") if plan.profiler == "nsight" else None
    except InputError as error:
        nsys, no_nsys = None, str(error)
    plan = replace(plan, nsys=nsys, started_at=time.time())
    manifest = Manifest(settings=manifest_settings(plan), git_commit=git_commit())
    writer = LaunchWriter(RunFolder(folder), 0, manifest, plan)
    said: set[str] = set()

    def on_report(report: Report) -> None:
        for message in _messages(plan, report):
            if message not in said:
                said.add(message)
                _log.warning("%s", message)
        had_files = bool(writer.files)
        writer.update([report], publish=True)
        if report.outcome == "failed":
            writer.release()
        elif problem := writer.problem or no_nsys:
            if report.problem is None:
                raise CaptureError(str(problem))
        elif nsys is not None and writer.files and not had_files:
            # The job's peers must not wait for it. Python does, before it exits.
            warn = partial(_log.warning, "overlaptrace: %s")
            has_secrets = seem_to_hold_a_secret(sys.orig_argv, {})
            threading.Thread(target=writer.export_reports, args=(warn, has_secrets)).start()

    def clean_up() -> None:
        if os.getpid() == recorder.report.pid:  # Not in a forked child that leaves the block.
            writer.release()
            shutil.rmtree(scratch, ignore_errors=True)

    scratch = Path(tempfile.mkdtemp(prefix="overlaptrace-"))
    recorder = Recorder(plan, scratch, on_report)
    cleanup.callback(clean_up)
    recorder.open(at_step_start=True)
    return recorder


def _messages(plan: CapturePlan, report: Report) -> list[str]:
    messages = [f"overlaptrace: {notice}" for notice in report.notices]
    if report.problem is not None:
        messages.append(f"overlaptrace gave up its capture: {report.problem}")
    if report.rank == 0 and (absent := absent_ranks(plan, report)):
        messages.append(f"overlaptrace: {absent}")
    return messages
