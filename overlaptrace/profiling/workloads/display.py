"""Shows a run's progress on standard error: a bar on a terminal, else a line for each launch."""

from types import TracebackType
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from overlaptrace.output.terminal import console
from overlaptrace.profiling.workloads.plan import RunPlan
from overlaptrace.support.text import count_of, printable


class RunDisplay:
    def __init__(self, plan: RunPlan, *, leads: bool) -> None:
        self._plan = plan
        self._leads = leads
        self._console = console(stderr=True)
        self._steps = plan.experiment.warmup + plan.experiment.steps
        self._started = 0
        # No refresh thread: it would take CPU time from the ranks that are being measured.
        self._bar = Progress(
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not (leads and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=self._steps * len(plan.launches()))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def launching(self, variant: str, launch: int) -> None:
        self._started += 1
        experiment = self._plan.experiment
        if self._leads:
            self._say(
                f"[{self._started}/{len(self._plan.launches())}] {experiment.workload} {variant}, "
                f"launch {launch}: {count_of(experiment.world_size, 'rank')} on {experiment.device}"
            )
        self.progress("starting", 0)

    def progress(self, phase: str, steps_done: int) -> None:
        completed = (self._started - 1) * self._steps + steps_done
        self._bar.update(self._task, description=phase, completed=completed, refresh=True)

    def output(self, rank: int, line: str) -> None:
        self._say(f"[rank {rank}] {line.expandtabs()}")

    def _say(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)
