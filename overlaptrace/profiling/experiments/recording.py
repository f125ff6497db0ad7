"""`record` on one node: checks the folder, and runs one launch or a whole experiment."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from overlaptrace.profiling.experiments.loop import MIN_FREE_BYTES, Experiment, Progress
from overlaptrace.profiling.experiments.variants import Design
from overlaptrace.profiling.experiments.workspace import workspace
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.launch.command import CommandLauncher
from overlaptrace.profiling.launch.signals import handling_signals, raise_interrupt
from overlaptrace.profiling.launch.supervisor import Variant, run_launch
from overlaptrace.profiling.provenance import launcher_task
from overlaptrace.runs import folder as folders
from overlaptrace.runs.failures import FailedVariant, stored_reason, write_failures
from overlaptrace.runs.folder import RunFolder
from overlaptrace.support.errors import OverlaptraceError
from overlaptrace.support.text import count_of


@dataclass(frozen=True)
class Repeats:
    least: int
    most: int
    is_settled: Callable[[Sequence[Path]], bool]
    """Whether the run folders so far, the base first, need no more launches."""


@dataclass(frozen=True)
class Recorded:
    folder: Path
    variants: list[Variant]
    failures: dict[str, OverlaptraceError]
    shows_figures: bool
    """True on one node of the job."""
    interrupted: bool = False


def record(
    design: Design,
    plan: CapturePlan,
    out: Path | None,
    repeats: Repeats | None,
    say: Callable[[str], None],
) -> Recorded:
    """Without `repeats` this is one launch, never carried on. Raises if nothing is kept."""
    plan = replace(plan, stoppable=plan.stop or repeats is not None)
    launcher = CommandLauncher(plan, say)
    with handling_signals(raise_interrupt), ExitStack() as stack:
        folder = out or _default_folder()
        if out is None or not out.exists():
            stack.callback(folders.remove_if_empty, folder)
        folders.make_folder(folder)
        folders.check_writable(folder)
        temporary = stack.enter_context(workspace(say, owns_jobs=plan.stoppable))
        for place in (folder, temporary):
            folders.check_space(place, MIN_FREE_BYTES)
        if (repeats is None or design.has_variants) and not RunFolder(folder).is_free_for(
            launcher_task()
        ):
            raise folders.occupied(folder)
        for warning in design.warnings():
            launcher.say(f"warning: {warning}")
        variants = design.variants(folder, plan, temporary, launcher.say)
        if repeats is None:
            result = run_launch(variants[0], 0, plan, launcher, temporary, is_repeated=False)
            return Recorded(folder, variants, {}, launcher.shows_figures, result.exit_code != 0)
        experiment = Experiment(
            variants=variants,
            plan=plan,
            launcher=launcher,
            repeats=repeats.least,
            max_repeats=repeats.most,
            on_progress=lambda progress: say(_describe(progress)),
            is_settled=lambda active: repeats.is_settled([each.folder.path for each in active]),
            survives_failures=design.is_sweep,
        )
        failures = _carry_on(experiment, folder, temporary, say)
        return Recorded(folder, variants, failures, launcher.shows_figures)


def _carry_on(
    experiment: Experiment, folder: Path, temporary: Path, say: Callable[[str], None]
) -> dict[str, OverlaptraceError]:
    finished = {each.name: each.folder.resume(each.manifest) for each in experiment.variants}
    if count := sum(finished.values()):
        say(f"Carrying on from {count_of(count, 'finished launch')} in {folder}.")
    write_failures(folder, [])  # They are tried again.
    try:
        failures = experiment.run(temporary, finished)
    except (KeyboardInterrupt, OverlaptraceError):
        if any(each.folder.holds_a_run() for each in experiment.variants):
            say(f"Finished launches are kept. To carry on, repeat the command with --out {folder}")
        raise
    if len(failures) == len(experiment.variants):
        name, error = next(iter(failures.items()))
        raise error.reworded(f"every variant failed. {name}: {error}")
    failed = [
        FailedVariant(each.name, each.manifest.swept, stored_reason(failures[each.name]))
        for each in experiment.variants
        if each.name in failures
    ]
    write_failures(folder, failed)
    return failures


def _describe(progress: Progress) -> str:
    name = f"{progress.variant.name}, " if progress.variant.name else ""
    return f"{progress.counter} {name}launch {progress.launch}{progress.time_left}"


def _default_folder() -> Path:
    """The tasks of one srun must agree on a name, which their clocks would not give them."""
    if (task := launcher_task()) is None:
        return folders.new_default_folder("record")
    names = (f"record-{task[0]}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    paths = (Path("runs", name) for name in names)
    return next(
        path
        for path in paths
        if all(RunFolder(each).is_free_for(task) for each in (path, *path.glob("[!.]*/")))
    )
