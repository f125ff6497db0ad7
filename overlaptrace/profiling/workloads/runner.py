"""`run`: an experiment whose variants are those of a workload."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from overlaptrace.model.results import Link
from overlaptrace.profiling.emulation import describe
from overlaptrace.profiling.experiments.loop import Experiment
from overlaptrace.profiling.experiments.workspace import workspace
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.launch.signals import handling_signals, raise_interrupt
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.profiling.provenance import git_commit
from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.profiling.workloads.display import RunDisplay
from overlaptrace.profiling.workloads.launcher import WorkloadLauncher
from overlaptrace.profiling.workloads.plan import Setup
from overlaptrace.profiling.workloads.workload import Workload
from overlaptrace.runs import folder as folders
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import Manifest


def run(
    workload: Workload,
    names: Sequence[str],
    setup: Setup,
    plan: CapturePlan,
    cluster: OneNode,
    *,
    out: Path | None,
    repeats: int,
    timeout_s: float,
) -> Path:
    """Writes one run folder for each variant, and returns the folder that holds them."""

    def after_launch(variant: Variant, launch: int) -> None:
        cluster.meet(f"{variant.name}/{launch}")
        variant.folder.forget_claims(launch)

    with handling_signals(raise_interrupt), ExitStack() as stack:
        own = _reserve(out, workload.name, names, stack) if cluster.leads else None
        folder = Path(cluster.gather("folder", own and str(own))[0])
        folders.make_folder(folder)
        # After a failure, the node that gives up its claim last may not be the leader.
        stack.callback(folders.remove_if_empty, *(folder / name for name in names))
        display = stack.enter_context(RunDisplay(setup, plan, leads=cluster.leads))
        commit = git_commit()
        variants = [
            Variant(
                name=name,
                folder=RunFolder(folder / name),
                manifest=_manifest(workload, name, setup, plan, commit),
            )
            for name in names
        ]
        Experiment(
            variants=variants,
            plan=plan,
            launcher=WorkloadLauncher(setup, cluster, display, timeout_s),
            repeats=repeats,
            max_repeats=repeats,
            on_progress=display.launching,
            after_launch=after_launch,
        ).run(stack.enter_context(workspace(display.say, owns_jobs=True)), dict.fromkeys(names, 0))
    return folder


def _reserve(out: Path | None, workload: str, names: Sequence[str], stack: ExitStack) -> Path:
    """A variant that comes to have no launch leaves no folder, so the command can be repeated."""
    folder = out or folders.new_default_folder(workload)
    if out is None or not out.exists():
        stack.callback(folders.remove_if_empty, folder)
    elif RunFolder(out).traces(0).exists() and RunFolder(out).holds_a_run():
        raise folders.occupied(out)
    for name in names:
        run = RunFolder(folder / name)
        run.reserve()
        stack.callback(folders.remove_if_empty, run.path)
        stack.callback(run.abandon_if_empty)
    return folder


def _manifest(
    workload: Workload, variant: str, setup: Setup, plan: CapturePlan, commit: str | None
) -> Manifest:
    return Manifest(
        workload=workload.name,
        variant=variant,
        baseline=workload.baseline,
        settings=setup.settings,
        link=None if setup.link_rate is None else Link(bytes_per_s=setup.link_rate),
        emulation=describe(plan.emulation) if plan.emulation else None,
        notes=workload.notes(setup.device),
        git_commit=commit,
    )
