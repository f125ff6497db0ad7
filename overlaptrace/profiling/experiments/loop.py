"""Launches variants in turn, so that a drifting machine touches them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.launch.signals import handling_signals, raise_interrupt
from overlaptrace.profiling.launch.supervisor import Launcher, Variant, run_launch
from overlaptrace.runs.folder import check_space, remove_if_empty
from overlaptrace.support.errors import OverlaptraceError

# Before the first launch, when the size of a capture is not yet known.
MIN_FREE_BYTES = 50_000_000


@dataclass(frozen=True)
class Progress:
    """A launch that is about to begin."""

    variant: Variant
    launch: int
    position: int
    """From 1, over all variants."""
    total: int
    may_end_sooner: bool
    seconds_left: float | None

    @property
    def counter(self) -> str:
        return f"[{self.position}/{'at most ' if self.may_end_sooner else ''}{self.total}]"

    @property
    def time_left(self) -> str:
        """` (about 3 min left)`, or nothing before a launch has been timed."""
        if (seconds := self.seconds_left) is None:
            return ""
        amount, unit = (seconds, "s") if seconds < 100 else (seconds / 60, "min")
        shown = f"{math.ceil(amount)} {unit}" if amount < 120 else f"{amount / 60:.1f} h"
        return f" ({'up to' if self.may_end_sooner else 'about'} {shown} left)"


@dataclass(frozen=True, kw_only=True)
class Experiment:
    variants: Sequence[Variant]
    plan: CapturePlan
    launcher: Launcher
    repeats: int
    max_repeats: int
    on_progress: Callable[[Progress], None]
    after_launch: Callable[[Variant, int], None] = lambda variant, launch: None
    is_settled: Callable[[Sequence[Variant]], bool] = lambda variants: False
    """Asked after each round, from `repeats` on, with the variants that have not failed."""
    survives_failures: bool = False

    def run(self, workspace: Path, finished: Mapping[str, int]) -> dict[str, OverlaptraceError]:
        """Goes on from the `finished` launches of each variant, and returns those that failed."""
        done = dict(finished)
        failures: dict[str, OverlaptraceError] = {}
        seconds: list[float] = []
        needed_bytes = MIN_FREE_BYTES
        with handling_signals(raise_interrupt):
            for launch in range(self.max_repeats):
                active = [each for each in self.variants if each.name not in failures]
                pending = [each for each in active if done[each.name] <= launch]
                # A round that an earlier command began is finished without asking again.
                is_extra = launch >= self.repeats and pending == active
                if not active or (is_extra and self.is_settled(active)):
                    break
                for variant in pending:
                    run = variant.folder.path
                    for place in (run if run.exists() else run.parent, workspace):
                        check_space(place, needed_bytes)
                    self.on_progress(self._progress(variant, launch, done, failures, seconds))
                    began = time.monotonic()
                    try:
                        self._launch(variant, launch, workspace)
                    except OverlaptraceError as error:
                        if not self.survives_failures:
                            raise
                        failures[variant.name] = error
                        self.launcher.say(f"{variant.name} is left out: {error}")
                    else:
                        seconds.append(time.monotonic() - began)
                        done[variant.name] += 1
                        traces = variant.folder.traces(launch).glob("rank*")
                        needed_bytes = max(needed_bytes, sum(f.stat().st_size for f in traces))
        return failures

    def _launch(self, variant: Variant, launch: int, workspace: Path) -> None:
        is_new = not variant.folder.path.exists()
        try:
            run_launch(variant, launch, self.plan, self.launcher, workspace, is_repeated=True)
        finally:
            if is_new:
                remove_if_empty(variant.folder.path)
        self.after_launch(variant, launch)

    def _progress(
        self,
        variant: Variant,
        launch: int,
        done: Mapping[str, int],
        failures: Mapping[str, object],
        seconds: Sequence[float],
    ) -> Progress:
        left = sum(max(self.max_repeats - n, 0) for name, n in done.items() if name not in failures)
        past = sum(done.values()) + len(failures)
        return Progress(
            variant=variant,
            launch=launch,
            position=past + 1,
            total=past + left,
            may_end_sooner=self.max_repeats > self.repeats,
            seconds_left=left * statistics.fmean(seconds) if seconds else None,
        )
