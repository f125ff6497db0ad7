"""Shows a run's progress on standard error: a bar on a terminal, else a line for each launch."""

from types import TracebackType
from typing import Self

from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from overlaptrace.output.render.terminal import console
from overlaptrace.profiling.experiments.loop import Progress
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.workloads.plan import Setup
from overlaptrace.support.text import count_of, printable


class RunDisplay:
    def __init__(self, setup: Setup, plan: CapturePlan, *, leads: bool) -> None:
        self._setup = setup
        self._leads = leads
        self._console = console(stderr=True)
        self._steps = plan.skip + plan.steps
        self._ranks = count_of(setup.world_size, "rank")
        if plan.emulation is not None:
            self._ranks = f"emulated rank {plan.emulation.rank} of {setup.world_size:,}"
        self._started = 0
        # No refresh thread: it would take CPU time from the ranks that are being measured.
        self._bar = Bar(
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not (leads and self._console.is_terminal),
        )
        self._task = self._bar.add_task("")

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

    def launching(self, progress: Progress) -> None:
        self._started, setup = progress.position, self._setup
        if self._leads:
            self.say(
                f"{progress.counter} {setup.workload} {progress.variant.name}, launch "
                f"{progress.launch}: {self._ranks} on {setup.device}"
                f"{progress.time_left}"
            )
        self._bar.update(self._task, total=self._steps * progress.total)
        self.progress("starting", 0)

    def progress(self, phase: str, steps_done: int) -> None:
        completed = (self._started - 1) * self._steps + steps_done
        self._bar.update(self._task, description=phase, completed=completed, refresh=True)

    def output(self, rank: int, line: str) -> None:
        self.say(f"[rank {rank}] {line.expandtabs()}")

    def say(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)
