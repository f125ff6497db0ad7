"""Where a run came from: the commit, the command less its secrets, and the task of an srun."""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_SECRET_WORD = (
    r"(?:token|secret|password|passwd|credentials?|(?:api|access|private|secret)[-_]?key)"
)
_SECRET_VARIABLE = re.compile(rf"(?:^|_)(?:{_SECRET_WORD}|key|pass|pat|auth)(?:_|$)", re.IGNORECASE)
_SECRET_NAME = rf"(?<![A-Za-z]){_SECRET_WORD}"
_SECRET_FLAG = re.compile(rf"-\S*{_SECRET_NAME}", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    rf"({_SECRET_NAME}=|(?<!\S)-\S*{_SECRET_NAME} +)\S+|(://)[^/@\s]+(?=@)", re.IGNORECASE
)
_SHORTEST_SECRET = 6
_HIDDEN = "***"
# Slurm's step for the shell of salloc.
_INTERACTIVE_STEP = "4294967290"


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


def git_commit() -> str | None:
    """The commit of the repository around the working folder, if there is one."""
    try:
        return git("rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None
    except OSError:
        return None


def without_secrets(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Hides the values of secret variables, of options such as --token, and passwords in URLs."""
    secrets = [
        value
        for name, value in environment.items()
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    words = []
    for before, word in zip(["", *command], command, strict=False):
        for secret in sorted(secrets, key=len, reverse=True):
            word = word.replace(secret, _HIDDEN)
        if _SECRET_FLAG.fullmatch(before) and not word.startswith("-"):
            word = _HIDDEN
        words.append(storable(_SECRET_VALUE.sub(rf"\1\2{_HIDDEN}", word)))
    return words


def storable(word: str) -> str:
    """A word of a command line, which may hold any bytes, as text for JSON."""
    return os.fsencode(word).decode(errors="backslashreplace")


def is_srun_task() -> bool:
    """False for a command typed in `srun --pty bash` or salloc, whose step is the shell's."""
    step = os.environ.get("SLURM_STEP_ID")
    return step not in (None, _INTERACTIVE_STEP) and "SLURM_PTY_PORT" not in os.environ


def launcher_task() -> tuple[str, int] | None:
    """A digest that the tasks of one srun or mpirun share, and this task's number."""
    if is_srun_task():
        number = os.environ.get("SLURM_PROCID", "")
    elif "PMIX_NAMESPACE" in os.environ and "SLURM_PTY_PORT" not in os.environ:
        number = os.environ.get("PMIX_RANK", "")
    else:
        return None
    names = ("SLURM_STEP_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    digest = hashlib.sha256(repr([os.environ.get(name) for name in names]).encode())
    return digest.hexdigest()[:12], int(number) if number.isdecimal() else 0
