"""Writes the files that a user asked for, and never over a trace."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overlaptrace.parsers import formats
from overlaptrace.parsers.foreign import FOREIGN, LFS_POINTER, Unread
from overlaptrace.parsers.head import Head
from overlaptrace.runs.saved_result import holds_an_analysis
from overlaptrace.support.errors import InputError
from overlaptrace.support.files import replacing

# How the gate's Markdown, JSON, JUnit XML and page begin.
_VERDICT = re.compile(
    rb"### Gate(: .*)?\n\n\*\*[A-Z]"
    rb'|\{\s*"schema_version": \d+,\s*"verdict":'
    rb'|<\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite name="overlaptrace'
    rb"|<!doctype html>(\n<.*){0,8}\n<title>(overlaptrace: |.* \xc2\xb7 overlaptrace</title>)"
)
_NAMES: dict[object, str] = {
    formats.ARCHIVE: "an archive",
    formats.OTHER_DATABASE: "a database",
    formats.CUT_EARLY: "the start of a trace or another file",
    LFS_POINTER: "a Git LFS pointer",
}


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields the path to write to, so that a failure leaves the old file or none."""
    refuse_to_overwrite(path)
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            yield path  # A pipe or /dev/stdout is written in place.
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            with replacing(path.resolve()) as temporary:
                yield temporary
    except OSError as error:
        raise InputError.about(
            path,
            "cannot_write",
            f"cannot write it: {error.strerror or error}.",
            "Choose another output path.",
        ) from None


def write_text(path: Path, text: str) -> None:
    with writing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def remove_earlier_verdict(path: Path) -> None:
    """So that a crash leaves no stale pass. Any other file stays until there is a new one."""
    # /dev/stdout leads to a regular file when the output is redirected.
    if path.is_file() and not path.absolute().is_relative_to("/dev"):
        with suppress(OSError):  # Writing it will fail too, and say why.
            if _VERDICT.match(Head(path).text):
                path.resolve().unlink()


def refuse_to_overwrite(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises InputError if `output` holds something that cannot be made again, or is an input.

    `writing` checks this too. A command calls it first, so as to fail before its work.
    """
    if os.path.isdir(output):  # noqa: PTH112 - never raises
        raise InputError.about(output, "cannot_write", "this is a folder.", "Name a file to write.")
    if not os.path.isfile(output):  # noqa: PTH113
        return
    what = _protected_content(output)
    for path in inputs:
        is_inside = what is not None and output.resolve().is_relative_to(path.resolve())
        if is_inside or (path.is_file() and output.samefile(path)):
            what = "one of the inputs"
    if what is not None:
        raise InputError.about(
            output,
            "would_overwrite",
            f"this is {what}, and is never written over.",
            "Choose another output path.",
        )


def _protected_content(path: Path) -> str | None:
    """What the file is, unless it could be an earlier output: those are text or Parquet."""
    head = Head(path)
    kind = formats.identify(head)
    if path.suffix == ".toml":
        return "a settings file"
    if kind in _NAMES:
        return _NAMES[kind]
    if not isinstance(kind, Unread) or kind in FOREIGN:
        return "a trace"
    if head.text.startswith(b"{") and b'"format_version"' in head.text:
        return "a run's manifest"
    if kind is formats.SAVED_RESULT and holds_an_analysis(path):
        return "a saved result"
    if head.compressed or (b"\0" in head.text and not head.raw.startswith(b"PAR1")):
        return "a binary file that overlaptrace did not write"
    return None
