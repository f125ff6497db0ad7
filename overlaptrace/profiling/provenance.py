"""Where a run came from: the commit, and the task of an srun."""

import hashlib
import os
import subprocess
from pathlib import Path

from overlaptrace.profiling.in_job.slurm import is_in_shell, is_srun_task


def git(*arguments: str | Path, folder: Path | None = None) -> "subprocess.CompletedProcess[str]":
    """Runs git with no hooks, and without refreshing the index. Raises if git is missing."""
    # A hook that calls overlaptrace has these set, and they would point git at its checkout.
    inherited = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    return subprocess.run(
        ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *arguments],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name not in inherited},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        check=False,
    )


def git_paths(*arguments: str | Path, folder: Path | None = None) -> list[str]:
    """The paths that a command lists; none outside a repository, or without git."""
    verb, *others = arguments
    try:
        return list(filter(None, git(verb, "-z", *others, folder=folder).stdout.split("\0")))
    except OSError:
        return []


def git_commit() -> str | None:
    """The commit of the repository around the working folder, if there is one."""
    try:
        return git("rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None
    except OSError:
        return None


def launcher_task() -> tuple[str, int] | None:
    """A digest that the tasks of one srun or mpirun share, and this task's number."""
    if is_srun_task():
        number = os.environ.get("SLURM_PROCID", "")
    elif "PMIX_NAMESPACE" in os.environ and (
        "OMPI_COMM_WORLD_RANK" in os.environ or not is_in_shell()
    ):
        number = os.environ.get("PMIX_RANK", "")
    else:
        return None
    names = ("SLURM_STEP_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    digest = hashlib.sha256(repr([os.environ.get(name) for name in names]).encode())
    return digest.hexdigest()[:12], int(number) if number.isdecimal() else 0
