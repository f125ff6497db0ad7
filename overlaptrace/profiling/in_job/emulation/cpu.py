"""A communicator on a CPU: a thread that sleeps for as long as each call would take."""

import atexit
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from queue import SimpleQueue

import torch
from torch import Tensor

from . import values
from .calls import Call, marked
from .work import Work

# To wake from a sleep takes about this long, so a caller with less to wait keeps its core.
_SHORTEST_SLEEP_NS = 100_000
# A future's callback may keep the link's thread, so a caller waits for that only so long.
_LONGEST_HANDOVER_S = 0.001
# The label of these copies. Under the job's, `predict` would take them for a copy of its shard.
_OWN_WORK = "emulated outputs"
_ids = count(1)


class _End(threading.Event):
    """The end of a call. It outlives the call, so it holds none of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.id = next(_ids)

    def marked_wait(self) -> bool:
        # Marked even if the call is over: on another link the host would block here.
        with marked(f"overlaptrace:wait on={self.id}"):
            return self.wait()


class CpuWork(Work):
    def __init__(self, call: Call) -> None:
        super().__init__(call.result)
        self.taken, self.end = threading.Event(), _End()
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

    def finish(self) -> None:
        self.end.set()
        self._future.set_result(self._result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.end.marked_wait()

    def is_completed(self) -> bool:
        return self.end.is_set()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # A wait for it, as by DDP, leaves no trace, so the trace says that one may be missing.
        with marked(f"overlaptrace:future on={self.end.id}"):
            return self._future


class CpuCommunicator:
    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[str, float, CpuWork]] = SimpleQueue()
        self._wire = threading.Lock()
        self._last: _End | None = None
        self._thread = threading.Thread(target=self._serve, name="emulated link", daemon=True)
        self._thread.start()
        atexit.register(self._drain)  # A thread that wakes inside torch as Python ends aborts it.

    def issue(self, call: Call, *, blocking: bool) -> Work:
        # The caller writes the outputs: a CPU copies more slowly than most links do.
        with marked(_OWN_WORK):
            values.apply(call.fills)
        # A future's callback runs on our thread, and may wait for a call of its own.
        is_callback = threading.current_thread() is self._thread
        if blocking or is_callback:
            if not is_callback:
                self._drain()
            is_short = call.time_ns < _SHORTEST_SLEEP_NS
            self._transfer(call.range_name, call.time_ns, _spin if is_short else time.sleep)
            return Work(call.result)
        work, is_idle = CpuWork(call), self._last is None or self._last.is_set()
        with marked(f"overlaptrace:post id={work.end.id}"):
            self._last = work.end
        self._queue.put((f"{call.range_name} id={work.end.id}", call.time_ns, work))
        if is_idle:  # Woken on this core, the thread would begin only after the next op.
            work.taken.wait(_LONGEST_HANDOVER_S)
        return work

    def _drain(self) -> None:
        if (last := self._last) is not None:
            last.marked_wait()
            if self._last is last:
                self._last = None

    def _transfer(self, name: str, time_ns: float, pause: Callable[[float], None]) -> None:
        with self._wire, marked(name):
            pause(time_ns / 1e9)

    def _serve(self) -> None:
        while True:
            name, time_ns, work = self._queue.get()
            work.taken.set()
            self._transfer(name, time_ns, time.sleep)
            work.finish()
            del work  # An idle thread must not keep a call's tensors alive.


def _spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
