"""`--ref`: points a job's command and variables at a commit's worktree, and not the checkout."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from overlaptrace.profiling.in_job.checkout import Checkout
from overlaptrace.profiling.provenance import git_paths
from overlaptrace.profiling.redaction import SCRIPT_SUFFIXES
from overlaptrace.support.errors import InputError

# Lets a job that runs in a worktree reach untracked files.
CHECKOUT_VARIABLE = "OVERLAPTRACE_CHECKOUT"
_KEPT_VARIABLE = re.compile(r"_|(OLD)?PWD|HOME|TMPDIR|(GIT|OVERLAPTRACE)_.*")
# A path may stand inside a word: in `key=PATH`, a list, JSON, a pattern or a shell's command line.
_DELIMITER = r"""[\s=:,;'"`()\[\]{}<>|&@*?$]"""
_PATH_END = re.compile(rf"{_DELIMITER}|\Z")
_PATH_START = re.compile(rf"(?:^|(?<=^-[A-Za-z])|(?<={_DELIMITER}))/(?!/)")
_LONGEST_PATH = 1024
_LITTER = {"__pycache__", ".DS_Store"}


class Redirection:
    """`out` is where the runs are written, which is none of the job's data."""

    def __init__(self, checkout: Checkout, out: Path, say: Callable[[str], None]) -> None:
        self._checkout, self._out, self._say = checkout, out.resolve(), say
        here = Path.cwd().resolve().relative_to(checkout.original)
        self.working_folder = checkout.worktree / here
        if not self.working_folder.is_dir():
            raise InputError(
                f"--ref {checkout.ref}: that commit has no folder {here}.",
                f"Run the command from {checkout.original}.",
                code="bad_ref",
            )

    def command(self, command: Sequence[str]) -> list[str]:
        """With the commit's own files, and the user's own program."""
        program, *arguments = command
        if "/" not in program or not (self.working_folder / program).exists():
            program = str(Path(shutil.which(program) or program).absolute())
        for word in arguments:
            self._check_relative(word.rpartition("=")[2] if word.startswith("-") else word)
        words = [self._redirected(word, is_named=True) for word in (program, *arguments)]
        for script in (self.working_folder / word for word in words if word.endswith(".sh")):
            self._check_script(script)
        return words

    def environment(self, swept: Mapping[str, str]) -> dict[str, str]:
        """What is to be added to this process's variables."""
        return {
            **self._inherited,
            **{name: self._redirected(value, is_named=True) for name, value in swept.items()},
            "PWD": str(self.working_folder),
            CHECKOUT_VARIABLE: self._checkout.original,
        }

    @cached_property
    def _inherited(self) -> dict[str, str]:
        return {
            name: moved
            for name, value in os.environ.items()
            if not _KEPT_VARIABLE.fullmatch(name)
            and (moved := self._redirected(value, is_named=self._is_chosen(name, value))) != value
        }

    def _is_chosen(self, name: str, value: str) -> bool:
        """False for a search path, and for the checkout's root, which CI puts in every job."""
        return not name.endswith("PATH") and os.path.realpath(value) != self._checkout.original

    def _check_script(self, script: Path) -> None:
        """What a shell reads is not seen as the job runs, so its script is searched."""
        text = os.fsdecode(script.read_bytes()) if _exists(script) and script.is_file() else ""
        if path := next((each for each in self._checkout.rival_files() if each in text), None):
            raise InputError(
                f"--ref {self._checkout.ref}: {script.name} names {path}, in your checkout, which "
                "differs in that commit.",
                "Reach that file by a relative path.",
                code="bad_ref",
                file=path,
            )

    def _check_relative(self, path: str) -> None:
        if _exists(path) and not _exists(self.working_folder / path):
            missing = f"{self._checkout.ref} has no {path}"
            if path.endswith(SCRIPT_SUFFIXES):
                raise InputError(
                    f"--ref {missing}.", "Commit it, or give its absolute path.", code="bad_ref"
                )
            self._say(f"{missing}. If the job reads it, give its absolute path.")

    def _redirected(self, text: str, *, is_named: bool) -> str:
        """`is_named` is false for a path that nobody chose for this job, which may not read it."""
        parts, done = [], 0
        for start in (found.start() for found in _PATH_START.finditer(text)):
            if start >= done and (path := self._longest_path(text[start : start + _LONGEST_PATH])):
                parts += [text[done:start], self._moved(path, is_named=is_named)]
                done = start + len(path)
        return "".join([*parts, text[done:]])

    def _longest_path(self, text: str) -> str | None:
        """The longest start of `text` that names something. A name may hold a delimiter."""
        starts = [text[: found.start()] for found in _PATH_END.finditer(text)]
        return next((s for s in starts[::-1] if _exists(s) or self._checkout.counterpart(s)), None)

    def _moved(self, path: str, *, is_named: bool) -> str:
        checkout = self._checkout
        if (moved := checkout.counterpart(path)) is None:
            return path
        if not moved.is_dir() or (untracked := self._untracked_in(Path(path))) is None:
            return f"{moved}/" if path.endswith("/") else str(moved)
        # The job may need those untracked files, which the worktree lacks.
        inside = moved.relative_to(checkout.worktree)
        changed = next((c for c in checkout.changed if Path(c).is_relative_to(inside)), None)
        if changed is not None and is_named:
            raise InputError(
                f"--ref {checkout.ref}: the command or a variable names {path}, in your checkout. "
                f"It holds both {changed}, which differs in that commit, and {untracked}, which is "
                "untracked.",
                "Give tracked files by a relative path, and untracked ones by their "
                "own absolute path.",
                code="bad_ref",
                file=path,
            )
        return path

    def _untracked_in(self, folder: Path) -> str | None:
        listed = git_paths(
            "ls-files", "--others", "--directory", "--no-empty-directory", folder=folder
        )
        paths = (folder.resolve() / each for each in listed)
        for path in paths:
            if path.name in _LITTER or path == self._out:
                continue
            if not self._out.is_relative_to(path) or _holds_more_than(path, self._out):
                return str(path.relative_to(self._checkout.original))
        return None


def _holds_more_than(folder: Path, inner: Path) -> bool:
    between = (each for each in inner.parents if each.is_relative_to(folder))
    return any(len(list(each.iterdir())) > 1 for each in between)


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - a word may be too long to be a file's name
