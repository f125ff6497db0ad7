"""The list of a sweep's failed variants, which may have left no run folder of their own."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.content import read_text
from overlaptrace.runs.archives import peeking
from overlaptrace.runs.discovery import unwrapped
from overlaptrace.runs.stored import decode_stored
from overlaptrace.support.errors import JobError, OverlaptraceError
from overlaptrace.support.files import replacing

FAILURES_NAME = "FAILED-VARIANTS"
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b")


class FailedVariant(msgspec.Struct, frozen=True):
    name: str
    swept: dict[str, str]
    reason: str


def stored_reason(error: OverlaptraceError) -> str:
    """How the job ended, less the text of its exception, which could hold a secret."""
    if not isinstance(error, JobError):
        return "a launch could not be captured."
    ending, _, cause = str(error).partition(". ")[0].partition(" after ")
    exception = _EXCEPTION.match(cause)
    return f"{ending} after {exception[0]}." if exception else f"{ending}."


def write_failures(folder: Path, failures: Sequence[FailedVariant]) -> None:
    if not failures:
        (folder / FAILURES_NAME).unlink(missing_ok=True)
        return
    with replacing(folder / FAILURES_NAME) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode({"variants": failures})))


class _Failures(msgspec.Struct):
    variants: list[FailedVariant]


def read_failures(folder: Path, limits: Limits) -> list[FailedVariant]:
    """`folder` may be an archive, or lie in one."""
    with peeking(folder, limits, lambda member: member.name == FAILURES_NAME) as found:
        # An archive may have a folder around what it holds.
        if not (path := (found if found == folder else unwrapped(found)) / FAILURES_NAME).is_file():
            return []
        remedy = "Restore it, or remove it to see the other variants."
        return decode_stored(path, read_text(path), _Failures, remedy).variants
