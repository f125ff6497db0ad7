"""Runs every launch of a plan and writes the run folders."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from overlaptrace.model.results import Link
from overlaptrace.profiling.signals import handling_signals
from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.profiling.workloads.launch import Observer, launch
from overlaptrace.profiling.workloads.orders import Order
from overlaptrace.profiling.workloads.plan import RunPlan
from overlaptrace.runs import folder as folders
from overlaptrace.runs.folder import MANIFEST_NAME, UNFINISHED_MARKER, Manifest


def run(plan: RunPlan, out: Path | None, cluster: OneNode, observer: Observer) -> Path:
    """Writes one run folder for each variant, and returns the folder that holds them."""
    finished = dict.fromkeys(plan.variants, 0)

    def claim_folders() -> Path:
        folder = out or folders.new_default_folder(plan.experiment.workload)
        if out is None or not out.exists():
            on_failure.callback(folders.remove_if_empty, folder)
        elif (out / MANIFEST_NAME).exists() and folders.launch_folder(out, 0).exists():
            raise folders.occupied(out)
        for variant in plan.variants:
            folders.claim(folder / variant)
            on_failure.callback(_tidy, folder / variant, finished)
        return folder

    with handling_signals(_interrupt), ExitStack() as on_failure:
        folder = cluster.agree_on(claim_folders)
        for variant, number in plan.launches():
            observer.launching(variant, number)
            _launch(plan, folder / variant, number, cluster, observer)
            finished[variant] += 1
            if cluster.leads and finished[variant] == plan.repeats:
                folders.finish(folder / variant, _manifest(plan, variant))
        on_failure.pop_all()
    return folder


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def _launch(plan: RunPlan, run: Path, number: int, cluster: OneNode, observer: Observer) -> None:
    name = f"{run.name}/{number}"
    folder = folders.launch_folder(run, number)
    folders.make_folder(folder)
    orders = [
        Order(
            experiment=plan.experiment,
            variant=run.name,
            rank=rank,
            local_rank=local_rank,
            folder=str(folder.absolute()),
            store=cluster.store_address(name),
        )
        for rank, local_rank in cluster.local_ranks.items()
    ]
    launch(orders, plan.timeout_s, observer, cluster.check)
    cluster.meet(name)


def _tidy(run: Path, finished: Mapping[str, int]) -> None:
    """Keeps whole launches. Without any, the folder goes, so that the command can be repeated."""
    shutil.rmtree(folders.launch_folder(run, finished[run.name]), ignore_errors=True)
    if not finished[run.name]:
        (run / UNFINISHED_MARKER).unlink(missing_ok=True)
        folders.remove_if_empty(run)


def _manifest(plan: RunPlan, variant: str) -> Manifest:
    experiment = plan.experiment
    return Manifest(
        workload=experiment.workload,
        variant=variant,
        baseline=plan.baseline,
        settings=experiment.settings,
        link=None if experiment.link_rate is None else Link(bytes_per_s=experiment.link_rate),
        device=experiment.device,
        profiler=experiment.profiler,
        world_size=experiment.world_size,
        notes=plan.notes,
        versions=folders.versions(),
        git_commit=folders.git_commit(),
        created=folders.now(),
    )
