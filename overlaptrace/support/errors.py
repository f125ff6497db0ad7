"""Errors that are reported to the user as a message, and the exit codes."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class ExitCode(IntEnum):
    SUCCESS = 0
    REGRESSION = 1
    UNUSABLE = 2
    INCONCLUSIVE = 3
    JOB_FAILED = 4
    INTERRUPTED = 130


class OverlaptraceError(Exception):
    """The base of every error that overlaptrace raises on purpose."""

    exit_code = ExitCode.UNUSABLE


class InputError(OverlaptraceError):
    """A file, setting or argument cannot be used."""


class JobError(OverlaptraceError):
    """The profiled job crashed or hung."""

    exit_code = ExitCode.JOB_FAILED


def unknown_name(what: str, name: str, valid: Iterable[str]) -> str:
    """A message for a misspelt name: the nearest valid one, then all of them."""
    choices = list(valid)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}."
