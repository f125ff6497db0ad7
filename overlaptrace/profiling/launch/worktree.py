"""Keeps what a job writes in a temporary worktree, and gives each launch the commit as it is."""

import json
import os
import shutil
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.profiling.in_job.checkout import Checkout
from overlaptrace.profiling.provenance import git
from overlaptrace.runs.folder import new_folder, remove_if_empty
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, shorten

# Stands for `..` in the path of a file that the job wrote above its checkout.
_PARENT = "_parent"

_Listing = dict[str, list[int]]
"""Each file's size and time of change, and nothing for a folder."""


@dataclass(frozen=True)
class Worktree:
    checkout: Checkout
    top: Path
    """A temporary folder that holds the worktree, and nothing else."""

    def prepare(self, destination: Path, say: Callable[[str], None]) -> None:
        """Notes what is there before a launch. It is noted on disk, in case `record` is killed."""
        keep_job_files(self.top, say)
        noted = [self.checkout.worktree, str(destination.absolute()), _listing(self.top)]
        _note(self.top).write_text(json.dumps(noted))


def keep_job_files(top: Path, say: Callable[[str], None]) -> None:
    """Moves every new or changed file out. If that fails, `top` must not be deleted."""
    if not _note(top).exists():
        return
    worktree, wanted, before = json.loads(_note(top).read_text())
    try:
        after = _listing(top)
        written = [path for path, state in after.items() if state and state != before.get(path)]
        if written:
            names = [_kept_name(path, worktree) for path in written]
            # An earlier try of the launch, or another node, may have taken the name.
            destination = new_folder(Path(wanted))
            for path, name in zip(written, names, strict=True):
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, kept := destination / name)
                if kept.is_symlink() and (target := kept.readlink()).is_relative_to(top):
                    kept.unlink()  # It would lead into the worktree, which is to be deleted.
                    kept.symlink_to(destination / _kept_name(str(target), worktree))
            say(
                f"The job wrote {count_of(len(names), 'file')}, kept in {destination}: "
                f"{shorten(', '.join(map(str, names)), 120)}"
            )
    except OSError as error:
        raise InputError.about(
            wanted,
            "cannot_write",
            f"what the job wrote cannot be moved there: {error.strerror or error}.",
            f"The rest is left in {worktree}; copy it from there.",
        ) from None
    remove_if_empty(*sorted(map(Path, after.keys() - before.keys()), reverse=True))
    if any(after.get(path) != state for path, state in before.items()):
        _restore(before, after)
    _note(top).unlink()


def _note(top: Path) -> Path:
    return top.with_suffix(".json")


def _listing(top: Path) -> _Listing:
    def fail(error: OSError) -> None:
        raise error

    found: _Listing = {}
    for folder, subfolders, files in os.walk(top, onerror=fail):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for path in (f"{folder}{os.sep}{name}" for name in (*subfolders, *sorted(files))):
            state = os.lstat(path)
            if stat.S_ISDIR(state.st_mode):
                found[path] = []
            elif stat.S_ISREG(state.st_mode) or stat.S_ISLNK(state.st_mode):
                found[path] = [state.st_size, state.st_mtime_ns]
    return found


def _kept_name(path: str, worktree: str) -> Path:
    parts = Path(os.path.relpath(path, worktree)).parts
    return Path(*(_PARENT if part == os.pardir else part for part in parts))


def _restore(before: _Listing, after: _Listing) -> None:
    """Checks out again the files that the job has changed or deleted."""
    for path, state in before.items():
        # Without its own .git, a folder could be taken for part of another repository.
        if Path(path).name == ".git" and after.get(path) == state:
            git("checkout-index", "--all", "--force", folder=Path(path).parent)
