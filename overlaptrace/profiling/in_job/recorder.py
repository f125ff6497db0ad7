"""One process's capture inside a user's job. No failure in here reaches the job."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import msgspec

from overlaptrace.profiling.in_job.identity import adopt_the_jobs_device, identify
from overlaptrace.profiling.in_job.other_profiler import OtherProfiler
from overlaptrace.profiling.in_job.plan import CapturePlan, Outcome, Report, Steps, Window
from overlaptrace.profiling.in_job.profilers.base import Profiler, RankInfo, make_profiler
from overlaptrace.profiling.in_job.step_timer import StepTimer
from overlaptrace.profiling.shared_folder import SharedFolder, own_claim
from overlaptrace.support.errors import InputError, OverlaptraceError

_PROFILES_ITSELF = (
    "the script already profiles itself with torch.profiler, and two profilers cannot run at "
    "once. Give its own traces to `overlaptrace analyze`, or turn its profiler off."
)
_ALSO_PROFILES_ITSELF = "The script also profiles itself, outside the capture."
_RANGES_ONLY = (
    "Without CUDA, Nsight Systems sees only steps and the script's own comm:* and compute:* "
    "NVTX ranges. The torch profiler sees operators and gloo too."
)
_LAST_STEP_PARTIAL = (
    "The capture ended inside a step, so its last step is only part of one, or is whatever "
    "followed the training. Run the job for longer, or capture less."
)
_BEFORE_CUDA = "The capture began before the job used CUDA and may lack GPU work. Begin it later."
# How long a time window waits for the end of a step, beyond two steps' time.
_STEP_GRACE_S = 0.5


class _State(Enum):
    WAITING = auto()
    PREPARED = auto()
    RECORDING = auto()
    TIMING = auto()
    """The trace is saved, and some unprofiled steps are still being timed."""
    OVER = auto()


class Recorder:
    """Call `open`, then `step` after each step, then `close`; from any thread."""

    def __init__(self, plan: CapturePlan, tell: Callable[[Report], None]) -> None:
        self.report = Report()
        self.obstacle: str | None = None
        """Why this process cannot be captured, should it come to that."""
        self.plan, self._tell = plan, tell
        self._folder = SharedFolder(Path(plan.folder))
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._state = _State.WAITING
        self._other = OtherProfiler(lambda: self._safely(self._give_way))
        self._clock = StepTimer()
        self._steps_seen = self._steps_recorded = 0
        self._window_is_open = False
        self._claimed: RankInfo | None = None
        self._profiler: Profiler | None = None
        self._notes: list[str] = []

    def open(self, *, at_step_start: bool, is_elected: Callable[[], bool] = lambda: True) -> None:
        """`is_elected` says, when a time window opens, whether this process is to record it."""
        self._other.watch()
        self._safely(self._say)
        span = self.plan.span
        if isinstance(span, Window):
            threading.Thread(
                target=self._run_window, args=(span, is_elected), name="overlaptrace", daemon=True
            ).start()
        elif at_step_start and span.skip == 0:
            self._safely(self._begin_step)

    def step(self) -> None:
        if self._state is not _State.OVER:
            self._safely(self._step)

    def close(self) -> None:
        self._safely(self._close)
        self._other.stop_watching()

    def give_up(self, problem: str) -> None:
        self._safely(lambda: self._fail(problem))

    def notice(self, text: str) -> None:
        if text not in self.report.notices:
            self._safely(lambda: self._say(notices=(*self.report.notices, text)))

    def _safely(self, action: Callable[[], None]) -> None:
        if os.getpid() != self._pid:  # A forked child, such as a data loader's worker.
            return
        with self._changed, self._other.own_calls():
            try:
                action()
            except OverlaptraceError as error:
                self._fail(str(error))
            except Exception as error:  # noqa: BLE001 - reported, and the job goes on
                self._fail(f"the profiler failed with {type(error).__name__}: {error}")
            self._changed.notify_all()

    def _say(self, **changes: Any) -> None:
        self.report = msgspec.structs.replace(self.report, steps_seen=self._steps_seen, **changes)
        self._tell(self.report)

    def _step(self) -> None:
        laps = {
            _State.WAITING: self._clock.before,
            _State.RECORDING: self._clock.during,
            _State.TIMING: self._clock.after,
        }
        self._clock.lap(laps.get(self._state))
        self._steps_seen += 1
        if self._steps_seen == 1:
            self._say()
        if self._state is _State.RECORDING and self._profiler is not None:
            self._profiler.close_step()
            self._steps_recorded += 1
            if self._has_enough():
                self._save()
                return
        if self._state is _State.TIMING and self._clock.full:
            self._close()
        self._begin_step()

    def _has_enough(self) -> bool:
        span = self.plan.span
        if isinstance(span, Steps):
            return self._steps_recorded >= span.count
        return not self._window_is_open

    def _begin_step(self) -> None:
        span = self.plan.span
        if isinstance(span, Steps):
            if self._steps_seen >= span.skip - 1:
                self._prepare()
            if self._steps_seen >= span.skip:
                self._start()
        elif self._window_is_open:
            self._start()  # If the step before has prepared it.
            self._prepare()
        if self._state is _State.RECORDING and self._profiler is not None:
            self._profiler.open_step(self._steps_seen)
        self._clock.restart()

    def _prepare(self) -> None:
        if self._state is not _State.WAITING:
            return
        subject, plan = identify(), self.plan
        self._say(rank=subject.rank, world_size=subject.world_size)
        if plan.ranks is not None and subject.rank not in plan.ranks:
            self._stand_down()
            return
        if self._other.active:
            raise InputError(_PROFILES_ITSELF)
        if self.obstacle is not None:
            raise InputError(self.obstacle)
        if not self._folder.claim(plan, subject):
            self.notice(f"Several processes are rank {subject.rank}; only the first is captured.")
            self._stand_down()
            return
        self._claimed = subject
        self._profiler = make_profiler(plan.profiler, subject, self._folder.traces, plan.nsys)
        self._profiler.prepare()
        self._state = _State.PREPARED
        self._say(outcome=Outcome.CAPTURING)
        if plan.profiler == "nsight" and not subject.cuda:
            self.notice(_RANGES_ONLY)

    def _stand_down(self) -> None:
        if self._state is _State.WAITING:
            self._state = _State.OVER
            self._say(outcome=Outcome.NOT_CHOSEN)

    def _start(self) -> None:
        if self._state is _State.PREPARED and self._profiler is not None:
            self._profiler.start()
            self._clock.discard_step()
            self._state = _State.RECORDING

    def _save(self) -> None:
        """Does nothing unless a capture is under way."""
        if self._state is _State.RECORDING and self._profiler is not None:
            self._profiler.close_step()
            self._profiler.stop()
            if self._claimed is not None and identify().cuda and not self._claimed.cuda:
                self._notes.append(_BEFORE_CUDA)
            self._profiler.save()
            self._profiler, self._state = None, _State.TIMING
            self._clock.discard_step()
            self._publish()
            self._say(outcome=Outcome.SAVED)

    def _save_within_a_step(self) -> None:
        if self._state is _State.RECORDING and self._steps_recorded:
            self._notes.append(_LAST_STEP_PARTIAL)
        self._save()

    def _publish(self) -> None:
        if self._claimed is not None:
            overhead = self._clock.overhead()
            own = own_claim(self.plan, saved=True, overhead=overhead, notes=self._notes)
            self._folder.publish(self.plan, self._claimed, own)

    def _close(self) -> None:
        span = self.plan.span
        # Without a whole step there is nothing to keep, unless steps were never asked for.
        if self._steps_recorded or isinstance(span, Window) or span.skip == 0:
            self._save_within_a_step()
        if self._state is _State.TIMING:
            self._publish()
        elif self._state is not _State.OVER:
            self._discard()
            self._say(outcome=Outcome.WAITING)
        self._state = _State.OVER

    def _give_way(self) -> None:
        if self._state in (_State.PREPARED, _State.RECORDING):
            raise InputError(_PROFILES_ITSELF)
        if self.report.outcome is not Outcome.FAILED:
            self.notice(_ALSO_PROFILES_ITSELF)

    def _fail(self, problem: str) -> None:
        saved = self.report.outcome is Outcome.SAVED
        # The first failure is the one to report. Any in the clean-up would follow from it.
        with suppress(Exception):
            self._discard()
        self._state = _State.OVER
        with suppress(Exception):
            self._say(outcome=Outcome.SAVED if saved else Outcome.FAILED, problem=problem)

    def _discard(self) -> None:
        profiler, self._profiler = self._profiler, None
        try:
            if profiler is not None:
                profiler.discard()
        finally:
            if self._claimed is not None and self._state is not _State.TIMING:
                claimed, self._claimed = self._claimed, None
                self._folder.release(claimed.rank)

    def _run_window(self, window: Window, is_elected: Callable[[], bool]) -> None:
        """Opens and shuts the window: at the end of a step if steps come, else by itself."""
        if self._wait_while(_State.WAITING, window.opens_at - time.time()):
            if not is_elected():
                self._safely(self._stand_down)
                return
            self._window_is_open = True
            self._wait_while(_State.WAITING, self._grace_s())
            self._safely(adopt_the_jobs_device)
            self._safely(self._prepare)
            self._wait_while(_State.PREPARED, self._grace_s())
            self._safely(self._start)
            self._wait_while(_State.RECORDING, window.duration_s)
            self._window_is_open = False
            self._wait_while(_State.RECORDING, self._grace_s())
            self._safely(self._save_within_a_step)

    def _wait_while(self, state: _State, seconds: float) -> bool:
        """True if the time ran out first."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._state is not state, max(seconds, 0))

    def _grace_s(self) -> float:
        return 2 * (self._clock.last_ns or 0) / 1e9 + _STEP_GRACE_S if self._steps_seen else 0
