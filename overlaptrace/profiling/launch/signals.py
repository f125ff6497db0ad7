"""Handles signals for the length of a block, and tells whether the job got them too."""

import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Schedulers send the last two to ask for a checkpoint.
JOB_SIGNALS = (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_BROADCAST_S = 0.5


@contextmanager
def handling_signals(
    handler: Callable[[int], None], numbers: Iterable[int] = STOP_SIGNALS
) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers:
            # Under nohup a hang-up is ignored, and stays so.
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
                previous = signal.signal(number, lambda number, frame: handler(number))
                stack.callback(signal.signal, number, previous)
        yield


def raise_interrupt(number: int) -> None:
    raise KeyboardInterrupt


class BroadcastDetector:
    """Tells a signal to this process alone from one that has reached the job as well.

    Slurm signals every process of a step, and a terminal a whole process group. A sibling of the
    job, which does nothing but die of the first signal it gets, shows which kind it was.
    """

    def __init__(self, *, job_has_own_session: bool) -> None:
        self._own_session = job_has_own_session
        self._caught: list[int] = []
        self._sibling = self._start()

    def was_broadcast(self, number: int) -> bool:
        """To be asked once for each signal that has come."""
        with suppress(subprocess.TimeoutExpired):
            self._sibling.wait(_BROADCAST_S)
        # On a busy machine it may have its signal, and not yet have run. Its end shows that.
        self.close()
        self._caught.append(abs(self._sibling.returncode))
        self._sibling = self._start()
        if number not in self._caught:
            return False
        self._caught.remove(number)
        return True

    def close(self) -> None:
        self._sibling.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            ["/bin/sh", "-c", f"trap 'exit {signal.SIGQUIT:d}' QUIT; read _; exit 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=self._own_session,
        )
