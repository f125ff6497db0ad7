"""`record` on one node: checks the folder, runs the job, and explains how the capture went."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.profiling.in_job.plan import CapturePlan, Outcome, Report, why_nothing_came
from overlaptrace.profiling.job import JobResult, run_job
from overlaptrace.profiling.shared_folder import SharedFolder, job_identity
from overlaptrace.profiling.workloads.failures import describe_exit
from overlaptrace.runs import folder as folders
from overlaptrace.support.errors import InputError, JobError

_OTHER_NODES_S = 60
_NEVER_STEPPED = (
    "the script never stepped a torch.optim optimiser (a step inside torch.compile is not seen). "
    "For a server, give a time window with --duration; or mark steps with overlaptrace.capture."
)
_NEVER_ATTACHED = (
    "no Python process of the job imported torch with the recorder attached. It is attached "
    "through PYTHONPATH, which `python -E`, `python -I`, a container or a wrapper script can drop; "
    "with srun or mpirun, put `overlaptrace record` after the launcher."
)


@dataclass(frozen=True)
class Recorded:
    shows_figures: bool
    """True on one node of the job."""
    interrupted: bool


def default_folder() -> Path:
    """The tasks of one srun must agree on a name, which their clocks would not give them."""
    job = job_identity()
    return Path("runs", f"record-{job}") if job else folders.new_default_folder("record")


def record(command: Sequence[str], plan: CapturePlan, say: Callable[[str], None]) -> Recorded:
    """Runs the job to its end. Raises if it failed, or if nothing could be captured."""
    folder = SharedFolder(Path(plan.folder))
    folder.refuse_an_earlier_run()
    folders.make_folder(folder.path)
    folders.check_writable(folder.path)
    said: set[str] = set()

    def narrate(reports: list[Report]) -> None:
        for line in _news(reports, plan):
            if line not in said:
                said.add(line)
                say(line)

    ending = run_job(command, plan, narrate)
    for rank, claim in folder.claims().items():
        if claim.owner == plan.owner and not claim.saved:
            folder.release(rank)
    return Recorded(_judge(ending, plan, folder), interrupted=ending.exit_code != 0)


def _news(reports: list[Report], plan: CapturePlan) -> list[str]:
    saved, capturing = (
        {report.rank for report in reports if report.outcome is outcome}
        for outcome in (Outcome.SAVED, Outcome.CAPTURING)
    )
    lines = [notice for report in reports for notice in report.notices]
    lines += [f"Gave up the capture: {report.problem}" for report in reports if report.problem]
    lines += filter(None, map(plan.absent_ranks, reports))
    if saved and capturing <= saved:
        lines.append(f"The capture is saved in {plan.folder}.")
    return lines


def _judge(ending: JobResult, plan: CapturePlan, folder: SharedFolder) -> bool:
    """Whether this node shows the figures."""
    saved = [report for report in ending.reports if report.outcome is Outcome.SAVED]
    kept = bool(saved and folder.trace_files())
    if ending.exit_code != 0 and not (ending.interrupted and kept):
        if ending.interrupted:
            raise KeyboardInterrupt
        left = f"Its capture is in {folder.path}." if kept else "Nothing was captured."
        raise JobError(f"the job {describe_exit(ending.exit_code)}. {left}")
    ranked = [report for report in ending.reports if report.rank is not None]
    if not kept:
        if problem := next((report.problem for report in ending.reports if report.problem), None):
            raise InputError(f"nothing was captured: {problem}")
        passed_over = all(report.outcome is Outcome.NOT_CHOSEN for report in ranked)
        if not (ranked and passed_over and plan.first_rank(ranked[0]) is not None):
            raise InputError(f"nothing was captured: {_why(ending, plan)}")
        return False  # The chosen ranks are on other nodes.
    if not any(report.rank == plan.first_rank(report) for report in ranked):
        return False
    _await_other_nodes(folder)
    return True


def _why(ending: JobResult, plan: CapturePlan) -> str:
    if absent := next(filter(None, map(plan.absent_ranks, ending.reports)), None):
        return absent
    if any(report.outcome is Outcome.CAPTURING for report in ending.reports):
        return "the job ended during the capture, without the chance to save it. Capture less."
    if ending.unattached is not None and not any(each.steps_seen for each in ending.reports):
        return (
            f"the recorder could not be loaded in {ending.unattached}. "
            "Install overlaptrace in the job's own environment."
        )
    if not ending.reports:
        return _NEVER_ATTACHED
    most = max(report.steps_seen for report in ending.reports)
    return why_nothing_came(plan.span, most) or _NEVER_STEPPED


def _await_other_nodes(folder: SharedFolder) -> None:
    """A rank that has claimed its place but not saved is still at work, or has been lost."""
    deadline = time.monotonic() + _OTHER_NODES_S
    while time.monotonic() < deadline and not all(c.saved for c in folder.claims().values()):
        time.sleep(0.2)
