"""A stream on a CPU: one thread that works through a queue."""

import contextvars
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from reference_workloads.runtime.ranges import label
from reference_workloads.runtime.streams import (
    Event,
    Handle,
    MissingWaitError,
    Stream,
    Task,
    entry_ids,
    resolve,
)

T = TypeVar("T")


class Failure:
    """The first error among a runtime's streams. It wakes every thread that waits for them."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._lock = threading.Lock()
        self._awaited: list[threading.Event] = []

    def report(self, error: BaseException) -> None:
        with self._lock:
            if self.error is None:
                self.error = error
            for signal in self._awaited:
                signal.set()

    def wait(self, signal: threading.Event) -> None:
        """Wait for `signal`, but raise as soon as any stream has failed."""
        with self._lock:
            self.check()
            self._awaited.append(signal)
        try:
            signal.wait()
        finally:
            with self._lock:
                self._awaited.remove(signal)
        self.check()

    def check(self) -> None:
        if self.error is not None:
            raise self.error


class _Entry(Handle[T]):
    """A task or a wait in a queue."""

    _value: T

    def __init__(self, name: str, stream: str, failure: Failure) -> None:
        self.id = next(entry_ids)
        self.description = f"{name} on stream {stream!r}"
        self._failure = failure
        self._finished = threading.Event()

    def finish(self, value: T) -> None:
        self._value = value
        self._finished.set()

    @property
    def value(self) -> T:
        self._failure.check()
        if not self._finished.is_set():
            raise MissingWaitError(
                f"the result of {self.description} was needed before it had finished; "
                "wait for an event recorded after it"
            )
        return self._value

    def result(self) -> T:
        # Marked even when the entry has finished: with other timings the host would block here.
        with label(f"stream:sync on={self.id}"):
            self.wait()
        return self._value

    def wait(self) -> None:
        self._failure.wait(self._finished)


@dataclass(frozen=True)
class _CpuEvent:
    stream: "CpuStream"
    last: _Entry[Any] | None

    def synchronize(self) -> None:
        if self.last is not None:
            self.last.result()


def _in_current_modes(function: Callable[[], T]) -> Callable[[], T]:
    """Grad mode, autocast and context variables are per thread: take the host's along."""
    context = contextvars.copy_context()
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None

    def run() -> T:
        with (
            torch.inference_mode() if inference else torch.set_grad_enabled(grad),
            torch.autocast("cpu", dtype) if dtype else nullcontext(),
        ):
            return context.run(function)

    return run


class CpuStream(Stream):
    """Streams that share a `failure` stop together: after an error no further task starts."""

    def __init__(self, name: str, rank: int, high_priority: bool, failure: Failure) -> None:
        super().__init__(name, rank, high_priority)
        self._failure = failure
        self._last: _Entry[Any] | None = None
        self._closed = False
        self._queue: SimpleQueue[tuple[_Entry[Any], Callable[[], Any]] | None] = SimpleQueue()
        # A daemon, because after an error it may be stuck in a collective with a live peer.
        self._thread = threading.Thread(target=self._serve, name=f"stream {name}", daemon=True)
        self._thread.start()

    def enqueue(self, task: Task[T]) -> Handle[T]:
        entry: _Entry[T] = _Entry(task.name, self.name, self._failure)
        delay = next(self._delays)

        def run() -> T:
            if delay:
                time.sleep(delay)
            return task.run(entry.id, self.name, resolve(task.args))

        self._put(entry, _in_current_modes(run))
        return entry

    def record(self) -> Event:
        return _CpuEvent(self, self._last)

    def wait(self, event: Event) -> None:
        assert isinstance(event, _CpuEvent)
        awaited = event.last
        if awaited is None or event.stream is self:
            return
        entry: _Entry[None] = _Entry("a wait", self.name, self._failure)

        def run() -> None:
            with label(f"stream:wait id={entry.id} stream={self.name} on={awaited.id}"):
                awaited.wait()

        self._put(entry, run)

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        if self._failure.error is None:
            self._thread.join()

    def _put(self, entry: _Entry[Any], run: Callable[[], Any]) -> None:
        self._failure.check()
        if self._closed:
            raise RuntimeError(f"stream {self.name!r} is closed: its Runtime has ended")
        # The range closes first, so that a launch always precedes its work in the trace.
        with label(f"stream:launch id={entry.id}"):
            self._last = entry
        self._queue.put((entry, run))

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None and self._failure.error is None:
            entry, run = item
            try:
                entry.finish(run())
            except BaseException as error:  # noqa: BLE001 (raised again on the host)
                if self._failure.error is None:
                    error.add_note(f"raised by {entry.description}")
                self._failure.report(error)
            del item, entry, run  # An idle stream must not keep its last task's inputs alive.
