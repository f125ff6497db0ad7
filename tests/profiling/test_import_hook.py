"""The hook by which the recorder, the guard and the emulation wait for a module."""

import importlib
import runpy
import sys

from overlaptrace.profiling.in_job import import_hook


def test_two_hooks_each_see_a_module_once_and_whole(tmp_path, monkeypatch):
    """A job that uses overlaptrace itself has the package under two names."""
    (tmp_path / "hooked.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for after_import in (
        import_hook.after_import,
        runpy.run_path(import_hook.__file__)["after_import"],
    ):
        after_import("hooked", lambda module: seen.append(module.VALUE))
    assert importlib.util.find_spec("hooked") is not None
    assert seen == []
    importlib.reload(importlib.import_module("hooked"))
    del sys.modules["hooked"]
    assert seen == [7, 7]
