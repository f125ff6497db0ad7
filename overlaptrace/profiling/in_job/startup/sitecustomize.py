"""Runs at the start of every Python process of a job that `overlaptrace record` started.

It attaches the recorder once the process has imported torch, and costs the others nothing.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every process down.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# The name under which the folder above is imported, whether or not the job has overlaptrace.
_PACKAGE = "_overlaptrace_in_job"


def _load(name: str) -> ModuleType:
    import importlib.util

    if _PACKAGE not in sys.modules:
        folder = __file__.rsplit(os.sep, 2)[0]
        spec = importlib.util.spec_from_file_location(_PACKAGE, f"{folder}{os.sep}__init__.py")
        assert spec is not None
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _redirect_imports(scratch: str) -> None:
    # An older Python, such as the system's in a wrapper script, cannot be captured anyway.
    if sys.version_info >= (3, 10) and os.access(f"{scratch}{os.sep}checkout.json", os.R_OK):
        import pathlib

        checkout = _load("checkout").Checkout.read(pathlib.Path(scratch))
        checkout.redirect_imports()
        checkout.watch_reads(pathlib.Path(scratch))


def _guard_files(scratch: str) -> None:
    if sys.version_info >= (3, 10) and os.access(f"{scratch}{os.sep}held-back", os.W_OK):
        _load("guard.install").guard(scratch)


def _wait_for_peers() -> None:
    if wait := getattr(sys.modules.get(f"{_PACKAGE}.attach"), "wait_for_peers", None):
        wait()


def _attach(scratch: str) -> None:
    try:
        _load("attach").attach(scratch)
    except Exception as error:  # The job goes on, and `record` tells the user.
        import contextlib
        import pathlib

        with contextlib.suppress(OSError):
            pathlib.Path(scratch, "unattached").write_text(f"{sys.executable} ({error!r})")
        if "OVERLAPTRACE_EMULATE" in os.environ:  # It would wait for ever for its peers.
            raise


def _become_the_emulated_rank() -> None:
    """Any further process of a launcher keeps its own rank, and is refused for it."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for word in os.environ.get("OVERLAPTRACE_EMULATE", "").split():
            name, _, os.environ[name] = word.partition("=")


class _AfterTorch:
    """An import finder that finds nothing itself."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_attach(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            _attach(self._scratch)

        loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _run_the_jobs_own() -> None:
    """This file hides any other sitecustomize, so it steps aside and imports that one."""
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    if "OVERLAPTRACE_RECORD" in os.environ:
        atexit.register(_wait_for_peers)  # Before any of the job's own, so as to run after them.
        _become_the_emulated_rank()
        _redirect_imports(os.environ["OVERLAPTRACE_RECORD"])
        _guard_files(os.environ["OVERLAPTRACE_RECORD"])
        sys.meta_path.insert(0, _AfterTorch(os.environ["OVERLAPTRACE_RECORD"]))
    _run_the_jobs_own()
