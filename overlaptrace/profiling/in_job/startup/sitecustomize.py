"""Runs at the start of every Python process of a job that `overlaptrace record` started.

It attaches the recorder once the process has imported torch, and costs the others next to nothing.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every process down.
if TYPE_CHECKING:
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
        _scratch = os.environ["OVERLAPTRACE_RECORD"]
        atexit.register(_wait_for_peers)  # Before any of the job's own, so as to run after them.
        _become_the_emulated_rank()
        _redirect_imports(_scratch)
        _guard_files(_scratch)
        _load("import_hook").after_import("torch", lambda torch: _attach(_scratch))
    _run_the_jobs_own()
