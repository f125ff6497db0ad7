"""The `overlaptrace` command: finds the subcommand and turns every failure into an exit code."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from overlaptrace.support.errors import ExitCode, InputError, OverlaptraceError
from overlaptrace.support.text import printable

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


def _leave_broken_pipe() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(_BROKEN_PIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="overlaptrace")
def cli() -> None:
    """How much communication is exposed, why, and whether a change made it worse.

    \b
    Exit codes: 0 success, 1 regression, 2 unusable input or usage,
    3 inconclusive, 4 the profiled job failed.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _exit_code(arguments)
    except OSError:  # Standard error is closed, so the failure could not even be reported.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        code = ExitCode.UNUSABLE
    gc.freeze()  # Spares the interpreter a last search for garbage among polars' objects.
    sys.exit(code)


def _exit_code(arguments: Sequence[str] | None) -> int:
    try:
        return int(cli.main(arguments, prog_name="overlaptrace", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return ExitCode.UNUSABLE
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return ExitCode.INTERRUPTED
    except OverlaptraceError as error:
        return _fail(error)
    except OSError as error:
        return _fail(InputError(f"{error.filename or 'input or output'}: {error.strerror}."))
    except SystemExit as error:
        # A user's workload may call sys.exit; only a verdict may exit 1.
        if error.code in (None, 0, _BROKEN_PIPE):
            raise
        return _fail(InputError(f"something that this command imported exited with {error.code}."))
    except BaseException as error:  # noqa: BLE001 - a panic in polars is not an Exception
        if os.environ.get("OVERLAPTRACE_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        return _fail(
            InputError(
                f"unexpected {type(error).__name__}: {error}\nThis is a bug in overlaptrace. "
                "Set OVERLAPTRACE_DEBUG=1 for a traceback to report."
            )
        )


def _fail(error: OverlaptraceError) -> int:
    message = "\n".join(map(printable, str(error).split("\n")))
    click.echo(f"{click.style('error:', fg='red', bold=True)} {message}", err=True)
    return error.exit_code
