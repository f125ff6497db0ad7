"""The profiler's callbacks are hidden from torch.compile, whenever the job imports that."""

import sys
import threading
from importlib import _bootstrap, import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

from overlaptrace.profiling.in_job.profilers.base import never_compiled

NAME = "torch._dynamo"


def test_a_compiler_that_another_thread_is_importing_is_waited_for(monkeypatch):
    begun, awaited = threading.Event(), threading.Event()

    def execute(module):
        begun.set()
        awaited.wait()
        module.disable = lambda function: ("hidden", function)

    loader = SimpleNamespace(create_module=lambda spec: None, exec_module=execute)
    finder = SimpleNamespace(find_spec=lambda name, *_: ModuleSpec(name, loader))
    monkeypatch.setattr(sys, "meta_path", [finder])
    monkeypatch.setitem(sys.modules, NAME, None)
    monkeypatch.setitem(vars(sys.modules["torch"]), "_dynamo", None)
    del sys.modules[NAME]
    job = threading.Thread(target=import_module, args=[NAME])
    job.start()
    begun.wait()

    # The import goes on only once this thread asks for its lock.
    lock_of = _bootstrap._get_module_lock
    monkeypatch.setattr(_bootstrap, "_get_module_lock", lambda name: awaited.set() or lock_of(name))
    try:
        assert never_compiled(print) == ("hidden", print)
    finally:
        awaited.set()
        job.join()
