"""Finds the `nsys` program and exports reports with it."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from overlaptrace.support.errors import InputError
from overlaptrace.support.files import replacing

NSYS_VARIABLE = "OVERLAPTRACE_NSYS"


def find_nsys(configured: str | None, needed_for: str) -> str:
    """The `nsys` setting, else the environment variable, else PATH."""
    named = configured or os.environ.get(NSYS_VARIABLE)
    found = shutil.which(Path(named).expanduser() if named else "nsys")
    if found is None:
        problem = f"{named} is not a program" if named else "nsys is not on PATH"
        raise InputError(
            f"{needed_for} needs Nsight Systems, but {problem}.",
            f"Install it, or give its path as `nsys` in the settings or in {NSYS_VARIABLE}.",
            code="missing_dependency",
        )
    return str(Path(found).absolute())


@cache
def has_option(nsys: str, verb: str, option: str) -> bool:
    """Whether this release's help lists the option. It refuses any that it does not know."""
    shown = subprocess.run(
        [nsys, verb, "--help"], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return option.encode() in shown.stdout + shown.stderr


def export_sqlite(nsys: str, report: Path, target: Path) -> None:
    """Writes `report` as the SQLite file `target`."""
    command = [nsys, "export", "--type=sqlite", "--force-overwrite=true", "--quiet=true"]
    if has_option(nsys, "export", "--include-json"):
        command.append("--include-json=true")  # NCCL's sizes and communicators are lost without it.
    with replacing(target) as temporary:
        # nsys expands % in an output name, so it gets a plain one inside the target's folder.
        done = subprocess.run(
            [*command, f"--output={temporary.name}", str(report.absolute())],
            cwd=target.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0 or not temporary.exists():
            said = " ".join((done.stderr + done.stdout).split())[-400:]
            raise InputError.about(
                report,
                "damaged",
                f"nsys could not export it: {said or f'exit code {done.returncode}'}.",
                "The report may be damaged or from a newer nsys; export it to SQLite where it "
                "was recorded.",
            )
