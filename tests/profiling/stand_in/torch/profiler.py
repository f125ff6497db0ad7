"""A profiler whose clock moves only when an operator runs, so its traces are always the same."""

import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

ProfilerActivity = SimpleNamespace(CPU="cpu", CUDA="cuda")
state = SimpleNamespace(_is_profiler_enabled=False)
distributed_info = {}
_events = []
_clock = SimpleNamespace(us=1_000_000)


def kineto_available():
    return True


def begin_range(name):
    return name, _clock.us


def end_range(handle, category="user_annotation", **args):
    name, start = handle
    if state._is_profiler_enabled and name != "python:gc":
        place = {"pid": os.getpid(), "tid": os.getpid(), "ts": start, "dur": _clock.us - start}
        _events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})


@contextmanager
def record_function(name):
    handle = begin_range(name)
    yield
    end_range(handle)


def operator(name, time_us, category="cpu_op", **args):
    handle = begin_range(name)
    _clock.us += time_us
    end_range(handle, category, **args)


class profile:  # noqa: N801
    def __init__(self, **options):
        pass

    def prepare_trace(self):
        _events.clear()

    def start_trace(self):
        state._is_profiler_enabled = True

    def stop_trace(self):
        # A time window, which the recorder's thread shuts, lasts until the job has worked in it.
        while threading.current_thread() is not threading.main_thread() and not _events:
            time.sleep(0.01)
        state._is_profiler_enabled = False

    def export_chrome_trace(self, path):
        head = {"distributedInfo": distributed_info} if distributed_info else {}
        Path(path).write_text(json.dumps({"schemaVersion": 1, **head, "traceEvents": _events}))
