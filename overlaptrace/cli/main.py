"""The `overlaptrace` command: finds the subcommand and turns every failure into an exit code."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from overlaptrace.cli.failure import Reply, report_failure
from overlaptrace.support.errors import ExitCode

# Each is a module of this package with a click command named `command`.
COMMANDS = (
    "list",
    "run",
    "record",
    "analyze",
    "explain",
    "predict",
    "compare",
    "gate",
    "calibrate",
    "report",
    "export",
)
_BROKEN_PIPE = 141  # What a shell reports for SIGPIPE.


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"overlaptrace.cli.{cmd_name}").command
        return command

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        try:
            return super().make_context(*args, **kwargs)
        except BrokenPipeError:
            _leave_broken_pipe()

    def invoke(self, ctx: click.Context) -> Any:
        # Click answers a closed pipe with exit 1, which CI would read as a regression.
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _leave_broken_pipe()


def _drop_output() -> None:
    """Or Python would fail to flush it on leaving, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _leave_broken_pipe() -> NoReturn:
    _drop_output()
    sys.exit(_BROKEN_PIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="overlaptrace")
def cli() -> None:
    """How much communication is exposed, why, and whether a change made it worse.

    \b
    Exit codes: 0 success, 1 regression, 2 unusable input or usage,
    3 inconclusive, 4 the profiled job failed, 130 interrupted.

    Programs and agents: add --brief for a short JSON answer that names the next command. With
    --brief or --format json, a failure is also one line of JSON on standard output, whose `error`
    has a code, a message, the file and a remedy.

    \b
    The codes, by what is at fault:
      the command   usage, bad_settings, no_match, bad_ref, bad_workload
      an input      not_found, unreadable, wrong_format, damaged, too_large,
                    incomplete, mixed_inputs
      an output     cannot_write, would_overwrite
      the question  change_refused, not_replayed, not_judged
      the job       job_failed, nothing_captured
      the machine   missing_dependency, worker_failed, system, interrupted
      overlaptrace  internal
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _exit_code(arguments)
    except OSError:  # An output is closed or full, so the failure could not be reported.
        _drop_output()
        code = ExitCode.UNUSABLE
    gc.freeze()  # Spares the interpreter a last search for garbage among polars' objects.
    sys.exit(code)


def _exit_code(arguments: Sequence[str] | None) -> int:
    reply = Reply.guessed_from(sys.argv[1:] if arguments is None else arguments)
    try:
        code = cli.main(arguments, prog_name="overlaptrace", standalone_mode=False, obj=reply)
        return int(code or 0)
    except BaseException as error:  # A panic in polars is not an Exception.
        # A user's workload may call sys.exit; only a verdict may exit 1.
        if isinstance(error, SystemExit) and error.code in (None, 0, _BROKEN_PIPE):
            raise
        return report_failure(error, reply)
