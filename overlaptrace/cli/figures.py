"""What `run` and `record` print once their traces are saved."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from overlaptrace.api import analyze, compare
from overlaptrace.cli.analyze import print_analysis
from overlaptrace.cli.compare import print_comparison
from overlaptrace.model.settings import Settings
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import printable, shell_path


def print_figures(runs: Sequence[Path], settings: Settings, output_format: str) -> None:
    """The analysis of one run, or the comparison of several with the first."""
    try:
        if len(runs) == 1:
            print_analysis(analyze(runs[0], settings=settings), runs, output_format)
        else:
            print_comparison(compare(*runs, settings=settings), runs, output_format)
    except InputError as error:
        kept = ", ".join(map(str, runs))
        raise error.reworded(f"{error}\nThe traces are kept in {kept}.") from None


def suggest(run: Path, *facts: str, to_stderr: bool) -> None:
    """`facts`, then the next command to try."""
    lines = ["", *facts, "To see why communication is exposed:"]
    for line in [*lines, f"  overlaptrace explain {shlex.quote(shell_path(run))}"]:
        click.echo(printable(line), err=to_stderr)
