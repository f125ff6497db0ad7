"""How a rank leaves a job that `record` stops.

It raises SystemExit at the end of a step, so that the script's `finally` blocks and exit handlers
run. It then waits for the other ranks: a launcher that saw it fail would kill those still saving.
"""

import dis
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import NoReturn

from .identity import in_process_group
from .plan import EXIT_FILE, STOP_FILE
from .recorder import Recorder

_INTERRUPTED = 128 + signal.SIGINT
_POLL_S = 0.05
_WATCH_S = 0.1
_MOST_RAISED = 3
_COLLECTIVES = "torch.distributed.distributed_c10d"
# Native calls in which the host waits for a collective that it has started before.
_WAITING_CALLS = {"wait", "synchronize", "run_backward", "item", "tolist", "cpu"}


class Departure:
    def __init__(self, scratch: Path, recorder: Recorder) -> None:
        self.is_asked = False
        """Whether this process has seen that the job is being stopped."""
        self._scratch, self._recorder = scratch, recorder
        self._hooks_lock = threading.Lock()
        self._raised = 0
        self._stepping_thread: threading.Thread | None = None

    def watch(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._interrupt_if_asked)
        threading.Thread(target=self._watch, name="overlaptrace", daemon=True).start()

    def after_step(self, steps_seen: int) -> None:
        is_last = steps_seen == self._recorder.plan.last_step
        if not (is_last or self.is_asked) or _is_exiting():
            return
        self._recorder.close()
        if is_last:  # A peer may still need this rank.
            self._recorder.update(paused=True)
            self._wait_for(STOP_FILE, _POLL_S)
            self._note_request()
        self._recorder.update(progress="leaving")
        self._raised += 1
        if self._raised > _MOST_RAISED:  # A bare `except:` around the step would go on training.
            os._exit(_INTERRUPTED)
        if threading.current_thread() is not threading.main_thread() and self._raised == 1:
            self._stepping_thread = threading.current_thread()
            os.kill(os.getpid(), _stop_signal())  # The main thread would take this for the end.
        raise SystemExit(_INTERRUPTED)

    def wait_for_peers(self) -> None:
        """The last thing that a process does."""
        report = self._recorder.report
        if report.pid == os.getpid() and report.is_rank and (self._scratch / STOP_FILE).exists():
            self._wait_for_stepping_thread()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):  # The script has closed it.
                    stream.flush()
            self._recorder.update(progress="left")
            self._wait_for(EXIT_FILE, _POLL_S)

    def _interrupt_if_asked(self, *_: object) -> None:
        """A script's `&` makes a process ignore SIGINT, without which it could not save."""
        if self.is_asked:
            raise KeyboardInterrupt

    def _wait_for_stepping_thread(self) -> None:
        """Python itself forgets a thread whose `join` was interrupted, though it may be saving."""
        thread = self._stepping_thread
        if thread is not None and not thread.daemon and thread is not threading.current_thread():
            while thread.ident in sys._current_frames():
                time.sleep(_POLL_S)

    def _wait_for(self, name: str, poll_s: float) -> bool:
        """False if the job has outlived `record`."""
        while not (self._scratch / name).exists():
            if not self._scratch.exists():
                return False
            time.sleep(poll_s)
        return True

    def _note_request(self) -> None:
        with self._hooks_lock:
            if not self.is_asked:
                self.is_asked = True
                sys.excepthook = self._quietly(sys.excepthook)
                # multiprocessing's forked children end so, as do some scripts.
                os._exit = self._after_peers(os._exit)  # type: ignore[assignment]

    def _quietly(self, show: Callable[..., object]) -> Callable[..., None]:
        """An interruption that `record` itself has caused needs no traceback."""

        def hook(kind: type, error: BaseException, trace: TracebackType | None) -> None:
            if not (kind is KeyboardInterrupt or (self._scratch / EXIT_FILE).exists()):
                show(kind, error, trace)

        return hook

    def _after_peers(self, exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        own = os.getpid()

        def exit_later(status: int) -> NoReturn:
            self.wait_for_peers()
            exit_now(status or (_INTERRUPTED if os.getpid() == own else 0))

        return exit_later

    def _watch(self) -> None:
        """Tells `record` whether a rank that is slow to leave is busy, or waits for its peers."""
        if not self._wait_for(STOP_FILE, _WATCH_S):
            return
        self._note_request()
        recorder, main = self._recorder, threading.main_thread().ident or 0
        number, place, since = _stop_signal(), None, 0.0
        while recorder.report.is_rank and recorder.report.progress != "left":
            now = _collective_at(sys._current_frames().get(main))
            if now is None or now != place:
                place, since = now, time.monotonic()
            changes = {
                "blocked_s": int(time.monotonic() - since),
                "stop_signal": None if _is_unwinding(main, recorder.report.steps_seen) else number,
            }
            if any(getattr(recorder.report, name) != value for name, value in changes.items()):
                recorder.update(**changes)
            time.sleep(_WATCH_S)


def _stop_signal() -> int:
    """The one that lets this process save: Python runs no `finally` block on a bare SIGTERM."""
    has_handler = callable(signal.getsignal(signal.SIGTERM))
    hears_ctrl_c = signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
    return signal.SIGINT if hears_ctrl_c and not has_handler else signal.SIGTERM


def _is_exiting() -> bool:
    """Whether a step that has just ended is part of the script's own clean-up."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, SystemExit | KeyboardInterrupt):
        error = error.__context__
    main = threading.main_thread()
    return error is not None or (threading.current_thread() is main and not main.is_alive())


def _is_unwinding(main: int, steps_seen: int) -> bool:
    """Whether the main thread is in a `finally` block, as after losing a peer in mid-step."""
    error: object = sys._current_exceptions().get(main)
    error = error[1] if isinstance(error, tuple) else error  # A tuple before Python 3.12.
    # Servers often start their event loop in an `except` block, and stay there.
    return isinstance(error, BaseException if steps_seen else SystemExit | KeyboardInterrupt)


def _collective_at(frame: FrameType | None) -> tuple[FrameType, int] | None:
    """The call in which a thread seems to wait for other ranks. Each new call is a new frame."""
    if frame is None:
        return None
    names = _names_on_line(frame.f_code, frame.f_lineno)
    if in_process_group() and _WAITING_CALLS & names:
        return None if "os" in names else (frame, frame.f_lasti)
    while frame is not None and frame.f_globals.get("__name__") != _COLLECTIVES:
        frame = frame.f_back
    return frame and (frame, frame.f_lasti)


@cache  # Or watching a long function would pass for work, and hide that the rank has hung.
def _names_on_line(code: CodeType, number: int) -> set[str]:
    spans = [(a, b) for a, b, line in code.co_lines() if line == number]
    return {
        each.argval
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname and any(a <= each.offset < b for a, b in spans)
    }
