"""One process's capture inside a job. No failure in here reaches the job."""

import fcntl
import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

import torch

from .frameworks import frameworks_in_use, imported_frameworks
from .identity import identify, in_graph_capture, peak_memory_bytes, select_the_jobs_device
from .other_profiler import OtherProfiler
from .plan import CaptureError, CapturePlan
from .profilers import Profiler, make_profiler
from .report import Report
from .shutdown import pause_at_exit
from .step_timer import StepTimer

PROFILES_ITSELF = (
    "the script already profiles itself with torch.profiler, and two profilers cannot run at "
    "once. Give its own traces to `overlaptrace analyze`, or turn its profiler off."
)
ALSO_PROFILES_ITSELF = "The script also profiles itself, outside the capture."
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
    """The profiler has stopped, and some unprofiled steps are still being timed."""
    OVER = auto()


def _nothing() -> None:
    pass


class Recorder:
    """Call `open`, then `step` after each step, then `close`; from any thread.

    Traces go to `scratch`, and every change to `on_report`. `check` may refuse the capture as it
    begins. `barrier` is called just before the profiler starts and just after it has stopped.
    `after_step` gets the number of steps so far, and may end the script.
    """

    def __init__(
        self,
        plan: CapturePlan,
        scratch: Path,
        on_report: Callable[[Report], None],
        *,
        check: Callable[[], None] = _nothing,
        barrier: Callable[[], None] = _nothing,
        after_step: Callable[[int], None] = lambda steps_seen: None,
    ) -> None:
        self.plan = plan
        self.report = Report(
            versions={"python": platform.python_version(), "torch": str(torch.__version__)}
        )
        self._scratch, self._on_report = scratch, on_report
        self._check, self._barrier, self._after_step = check, barrier, after_step
        self._changed = threading.Condition()
        self._state = _State.WAITING
        self._other = OtherProfiler(lambda: self._safely(self._give_way))
        self._timer = StepTimer()
        self._steps_seen = self._steps_recorded = 0
        self._window_is_open = False
        self._rank_lock: IO[str] | None = None
        self._profiler: Profiler | None = None
        self._saver: threading.Thread | None = None
        # Exit handlers run last to first, so the pause follows one that closes this recorder.
        pause_at_exit()

    def open(self, *, at_step_start: bool, is_elected: Callable[[], bool] = lambda: True) -> None:
        """`is_elected` says, when a time window opens, whether this process is to record it."""
        self._other.watch()
        self.update()
        if self.plan.duration_s is not None:
            window = (self.plan.duration_s, is_elected)
            threading.Thread(
                target=self._run_window, args=window, name="overlaptrace", daemon=True
            ).start()
        elif at_step_start:
            self._safely(self._begin_step if self.plan.skip == 0 else self._prepare_if_next)

    def step(self) -> None:
        if self._is_forked or in_graph_capture():
            return
        self._steps_seen += 1
        if self._state is not _State.OVER:
            self._safely(self._step)
        self._after_step(self._steps_seen)

    def close(self) -> None:
        self._safely(self._close)
        self._other.stop_watching()
        if self._saver is not None and not self._is_forked:
            self._saver.join()

    def update(self, **changes: Any) -> None:
        """Reports a change of the given fields."""
        self._safely(lambda: self._say(**changes))

    def give_up(self, problem: str) -> None:
        self._safely(lambda: self._fail(problem))

    def notice(self, text: str) -> None:
        if text not in self.report.notices:
            self.update(notices=(*self.report.notices, text))

    def note(self, text: str) -> None:
        self.update(notes=(*self.report.notes, text))

    @property
    def _is_forked(self) -> bool:
        """Whether this is a child, such as a data loader's worker."""
        return os.getpid() != self.report.pid

    def _safely(self, action: Callable[[], None]) -> None:
        if self._is_forked:
            return
        with self._changed, self._other.own_calls():
            try:
                action()
            except Exception as error:  # noqa: BLE001 - reported, and the job goes on
                self._fail(_describe(error))
            self._changed.notify_all()

    def _say(self, **changes: Any) -> None:
        self.report = replace(
            self.report, time_ns=time.time_ns(), steps_seen=self._steps_seen, **changes
        )
        self._on_report(self.report)

    def _step(self) -> None:
        laps = {
            _State.WAITING: self._timer.before,
            _State.RECORDING: self._timer.during,
            _State.TIMING: self._timer.after,
        }
        self._timer.lap(laps.get(self._state))
        if self._steps_seen == 1:
            self._say()
        if self._state is _State.RECORDING and self._profiler is not None:
            self._profiler.close_step()
            self._steps_recorded += 1
            if self._has_enough():
                self._save(at_exit=False)
                return
        if self._state is _State.TIMING and len(self._timer.after) >= self.plan.timed_steps:
            self._close()
        self._begin_step()

    def _has_enough(self) -> bool:
        if self.plan.duration_s is None:
            return self._steps_recorded >= self.plan.steps
        return not self._window_is_open

    def _prepare_if_next(self) -> None:
        if self._steps_seen >= self.plan.skip - 1:
            self._prepare()

    def _begin_step(self) -> None:
        if self.plan.duration_s is None:
            self._prepare_if_next()
            if self._steps_seen >= self.plan.skip:
                self._start()
        elif self._window_is_open:
            self._start()  # If the step before has prepared it.
            self._prepare()
        if self._state is _State.RECORDING and self._profiler is not None:
            self._profiler.open_step(self._steps_seen)
        self._timer.restart()

    def _prepare(self) -> None:
        if self._state is not _State.WAITING:
            return
        info, plan = identify(), self.plan
        self._say(rank=info.rank, world_size=info.world_size, cuda=info.cuda)
        if plan.ranks is not None and info.rank not in plan.ranks:
            self._stand_down()
            return
        if self._other.active:
            raise CaptureError(PROFILES_ITSELF)
        self._check()
        if not self._lock_rank(info.rank):
            self.notice(f"Several processes are rank {info.rank}; only the first is captured.")
            self._stand_down()
            return
        self._say(
            outcome="capturing",
            frameworks=imported_frameworks(),
            frameworks_in_use=frameworks_in_use(),
        )
        self._profiler = make_profiler(plan, info, self._scratch)
        self._profiler.prepare()
        self._state = _State.PREPARED
        if plan.profiler == "nsight" and not info.cuda:
            self.notice(_RANGES_ONLY)

    def _lock_rank(self, rank: int) -> bool:
        """False if another process has saved this rank, or is alive and capturing it."""
        self._rank_lock = (self._scratch / f"{rank}.lock").open("a", buffering=1)
        try:
            fcntl.lockf(self._rank_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return self._rank_lock.tell() == 0

    def _stand_down(self) -> None:
        if self._state is _State.WAITING:
            self._state = _State.OVER
            self._say(outcome="not_chosen")

    def _start(self) -> None:
        if self._state is _State.PREPARED and self._profiler is not None:
            # Resident memory is read now: later it holds the profiler's buffers too.
            self._say(peak_memory_bytes=self.report.peak_memory_bytes or peak_memory_bytes())
            self._barrier()
            self._profiler.start()
            self._timer.discard_step()
            self._state = _State.RECORDING

    def _save(self, *, at_exit: bool) -> None:
        """Does nothing unless a capture is under way."""
        if self._state is not _State.RECORDING or (profiler := self._profiler) is None:
            return
        profiler.close_step()
        profiler.stop()
        self._barrier()
        if identify().cuda and not self.report.cuda:
            self.note(_BEFORE_CUDA)
        if profiler.saves_in_background and not at_exit:
            self._saver = threading.Thread(target=self._save_in_background, args=(profiler,))
            self._saver.start()
        else:
            self._saved(profiler.save())
        self._profiler, self._state = None, _State.TIMING
        self._timer.discard_step()

    def _save_in_background(self, profiler: Profiler) -> None:
        try:
            files = profiler.save()
        except Exception as error:  # noqa: BLE001 - reported, and the job goes on
            self.give_up(_describe(error))
        else:
            self._safely(lambda: self._saved(files))

    def _saved(self, files: list[Path]) -> None:
        print("saved", file=self._rank_lock)
        self._say(outcome="saved", files=tuple(map(str, files)), **self._measurements())

    def _measurements(self) -> dict[str, int | None]:
        peak = self.report.peak_memory_bytes or 0
        cuda = self.report.cuda
        times = self._timer.medians(cuda=cuda) if self.plan.timed_steps else {}
        return times | {"peak_memory_bytes": max(peak, peak_memory_bytes()) if cuda else peak}

    def _save_within_a_step(self, *, at_exit: bool = False) -> None:
        if self._state is _State.RECORDING and self._steps_recorded:
            self.note(_LAST_STEP_PARTIAL)
        self._save(at_exit=at_exit)

    def _close(self) -> None:
        # Without a whole step there is nothing to keep, unless steps were never asked for.
        if self._steps_recorded or self.plan.skip == 0:
            self._save_within_a_step(at_exit=True)
        if self._state is _State.TIMING:
            self._say(timed=True, **self._measurements())
        elif self._state is not _State.OVER:
            self._discard()
            self._say(outcome="waiting")
        self._state = _State.OVER
        if self._saver is None or not self._saver.is_alive():
            self._unlock_rank()

    def _give_way(self) -> None:
        if self._state in (_State.PREPARED, _State.RECORDING):
            raise CaptureError(PROFILES_ITSELF)
        if self.report.outcome != "failed":
            self.notice(ALSO_PROFILES_ITSELF)

    def _fail(self, problem: str) -> None:
        is_kept = self.report.outcome == "saved"
        # The first failure is the one to report. Any in the clean-up would follow from it.
        with suppress(Exception):
            self._discard()
        self._state = _State.OVER
        with suppress(Exception):
            self._say(outcome="saved" if is_kept else "failed", problem=problem, timed=True)

    def _discard(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.discard()

    def _unlock_rank(self) -> None:
        if self._rank_lock is not None:
            self._rank_lock.close()

    def _run_window(self, duration_s: float, is_elected: Callable[[], bool]) -> None:
        """Opens and shuts the window: at the end of a step if steps come, else by itself."""
        opens_in_s = self.plan.started_at + self.plan.delay_s - time.time()
        if self._wait_while(_State.WAITING, opens_in_s):
            if not is_elected():
                self._safely(self._stand_down)
                return
            self._window_is_open = True
            self._wait_while(_State.WAITING, self._grace_s())
            self._safely(select_the_jobs_device)
            self._safely(self._prepare)
            self._wait_while(_State.PREPARED, self._grace_s())
            self._safely(self._start)
            self._wait_while(_State.RECORDING, duration_s)
            self._window_is_open = False
            self._wait_while(_State.RECORDING, self._grace_s())
            self._safely(self._save_within_a_step)

    def _wait_while(self, state: _State, seconds: float) -> bool:
        """True if the time ran out first."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._state is not state, max(seconds, 0))

    def _grace_s(self) -> float:
        return 2 * (self._timer.last_ns or 0) / 1e9 + _STEP_GRACE_S if self._steps_seen else 0


def _describe(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    return f"the profiler failed with {type(error).__name__}: {error}"
