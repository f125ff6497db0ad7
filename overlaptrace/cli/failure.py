"""Reports a failure: in words on standard error and, if JSON was asked for, on standard output."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Self, TextIO

import click

from overlaptrace.support.errors import ExitCode, InputError, OverlaptraceError
from overlaptrace.support.text import clipped, printable

if TYPE_CHECKING:
    from overlaptrace.model.failure import Failure

_BRIEF_TEXT_BYTES = 4_500


@dataclass
class Reply:
    """What standard output is owed. It gets one JSON document at most."""

    output_format: str | None
    stream: TextIO = field(default_factory=lambda: sys.stdout)
    is_given: bool = False
    is_shared: bool = False
    """Whether a job writes there too, and may have left a line unfinished."""

    @classmethod
    def guessed_from(cls, arguments: Sequence[str]) -> Self:
        """For a command line that click may refuse. If it does not, its reading replaces this."""
        words = list(takewhile(lambda word: word != "--", arguments))
        formats = [
            after if word == "--format" else word.removeprefix("--format=")
            for word, after in zip(words, [*words[1:], ""], strict=False)
            if word.partition("=")[0] == "--format"
        ]
        return cls("brief" if "--brief" in words else formats[-1] if formats else None)

    @classmethod
    def current(cls) -> Self:
        context = click.get_current_context(silent=True)
        return (context and context.find_object(cls)) or cls(None)


def report_failure(cause: BaseException, reply: Reply) -> int:
    """Returns the exit code."""
    error = _as_error(cause)
    if isinstance(cause, click.ClickException):
        cause.show()
    elif error.code == "interrupted":
        click.echo(str(error), err=True)
    else:
        if error.code == "internal" and os.environ.get("OVERLAPTRACE_DEBUG"):
            sys.excepthook(type(cause), cause, cause.__traceback__)
        message = "\n".join(map(printable, str(error).split("\n")))
        click.echo(f"{click.style('error:', fg='red', bold=True)} {message}", err=True)
    if reply.output_format in ("json", "brief") and not reply.is_given:
        line = _line(failure_of(error), is_brief=reply.output_format == "brief")
        click.echo("\n" * reply.is_shared + line)
    return error.exit_code


def failure_of(cause: BaseException) -> "Failure":
    from overlaptrace.model.failure import Failure

    error = _as_error(cause)
    return Failure(error.code, str(error), error.file, error.remedy, int(error.exit_code))


def _line(failure: "Failure", is_brief: bool) -> str:
    """On one line, so that it can be told from the output of a recorded job."""
    from msgspec.structs import asdict

    from overlaptrace.model.results import SCHEMA_VERSION

    fields = {
        key: clipped(value, _BRIEF_TEXT_BYTES) if is_brief and isinstance(value, str) else value
        for key, value in asdict(failure).items()
    }
    return json.dumps({"schema_version": SCHEMA_VERSION, "error": fields})


def _as_error(cause: BaseException) -> OverlaptraceError:
    match cause:
        case OverlaptraceError():
            return cause
        case click.ClickException():
            context = getattr(cause, "ctx", None)
            command = context.command_path if context else "overlaptrace"
            remedy = f"Correct the command. `{command} --help` lists what it takes."
            return InputError(remedy=remedy).reworded(cause.format_message())
        case click.Abort() | KeyboardInterrupt():
            error = OverlaptraceError("Interrupted.", code="interrupted")
            error.exit_code = ExitCode.INTERRUPTED
            return error
        case OSError(filename=file):
            problem = f"{file or 'input or output'}: {cause.strerror}."
            return InputError(problem, code="system", file=file)
        case SystemExit():
            problem = f"something that this command imported exited with {cause.code}."
            return InputError(problem, code="bad_workload")
    return InputError(
        f"unexpected {type(cause).__name__}: {cause}\nThis is a bug in overlaptrace.",
        "Set OVERLAPTRACE_DEBUG=1 for a traceback to report.",
        code="internal",
    )
