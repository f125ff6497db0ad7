"""Errors that are reported to the user as a message, and the exit codes."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Literal, Self


class ExitCode(IntEnum):
    SUCCESS = 0
    REGRESSION = 1
    UNUSABLE = 2
    INCONCLUSIVE = 3
    JOB_FAILED = 4
    INTERRUPTED = 130


ErrorCode = Literal[
    "usage",
    "bad_settings",
    "not_found",
    "unreadable",
    "wrong_format",
    "damaged",
    "too_large",
    "incomplete",
    "mixed_inputs",
    "cannot_write",
    "would_overwrite",
    "missing_dependency",
    "worker_failed",
    "no_match",
    "change_refused",
    "not_replayed",
    "not_judged",
    "bad_ref",
    "bad_workload",
    "nothing_captured",
    "job_failed",
    "interrupted",
    "system",
    "internal",
]

# What to do about an error that has no remedy of its own.
_REMEDIES: dict[ErrorCode, str] = {
    "usage": "Correct the option or argument that the message names. --help explains each.",
    "bad_settings": "Correct that setting.",
    "not_found": "Check the path.",
    "unreadable": "Check the path and its permissions.",
    "wrong_format": "Give a torch.profiler trace, or an Nsight Systems report or export.",
    "damaged": "Copy or record it again.",
    "too_large": "Raise the limit in the settings.",
    "incomplete": "Record it again, with what the message says is missing.",
    "mixed_inputs": "Give one run at a time.",
    "cannot_write": "Choose a place that can be written and has room.",
    "would_overwrite": "Choose another output path.",
    "missing_dependency": "Install what the message names.",
    "worker_failed": "Run it again with --jobs 1.",
    "no_match": "Use a name that the message lists. `overlaptrace predict --help` has selectors.",
    "change_refused": "Try another change or selector, or record what the message says is missing.",
    "not_replayed": "Record the job again as the message says. Until then, `explain` gives bounds.",
    "not_judged": "Record again without the fault that the message names, or --allow a difference.",
    "bad_ref": "Check that each --ref is a commit of this repository, with the files of the job.",
    "bad_workload": "Correct the workload, or choose one from `overlaptrace list`.",
    "nothing_captured": "Remove the cause that the message names, and record again.",
    "job_failed": "Read the job's own output, fix the cause, and run it again.",
    "interrupted": "Run the command again.",
    "system": "Remove the cause that the system gave, and run the command again.",
    "internal": "Set OVERLAPTRACE_DEBUG=1 for a traceback to report.",
}


class OverlaptraceError(Exception):
    """The base of every error that overlaptrace raises on purpose.

    Its text is the problem and then the remedy. For programs it has a `code`, the `file` at fault
    or None, and the `remedy` alone.
    """

    exit_code = ExitCode.UNUSABLE
    code: ErrorCode = "usage"

    def __init__(
        self,
        problem: str = "",
        remedy: str | None = None,
        *,
        code: ErrorCode | None = None,
        file: object = None,
    ) -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self._remedy = remedy
        self.file = None if file is None else str(file)
        if code is not None:
            self.code = code

    @classmethod
    def about(cls, file: object, code: ErrorCode, problem: str, remedy: str | None = None) -> Self:
        """An error whose text begins with the file's name."""
        return cls(f"{file}: {problem}", remedy, code=code, file=file)

    @property
    def remedy(self) -> str:
        return self._remedy or _REMEDIES[self.code]

    def by_default(self, code: ErrorCode) -> Self:
        """Gives it this code unless it was raised with one: for a stage that refuses in one way."""
        vars(self).setdefault("code", code)
        return self

    def reworded(self, text: str) -> Self:
        """The same error in other words. A new error would lose the code, file and remedy."""
        self.args = (text,)
        return self


class InputError(OverlaptraceError):
    """A file, setting or argument cannot be used. Without a code, it is an argument."""


class JobError(OverlaptraceError):
    """The profiled job crashed or hung."""

    exit_code = ExitCode.JOB_FAILED
    code = "job_failed"


def unknown_name(what: str, name: str, valid: Iterable[str]) -> str:
    """A message for a misspelt name: the nearest valid one, then all of them."""
    choices = list(valid)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}."
