"""What `run` and `record` print once their traces are saved."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from overlaptrace.api import analyze, compare
from overlaptrace.cli.common import print_result
from overlaptrace.cli.compare import print_comparison
from overlaptrace.model.settings import Settings
from overlaptrace.output.analysis.figures import analysis_csv, analysis_document
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import printable


def print_figures(runs: Sequence[Path], settings: Settings, output_format: str) -> None:
    """The analysis of one run, or the comparison of several with the first."""
    try:
        if len(runs) == 1:
            analysis = analyze(runs[0], settings=settings)
            print_result(
                output_format,
                analysis,
                analysis.warnings,
                document=lambda: analysis_document(analysis),
                csv=lambda: analysis_csv(analysis),
            )
        else:
            print_comparison(compare(*runs, settings=settings), output_format)
    except InputError as error:
        kept = ", ".join(map(str, runs))
        raise error.reworded(f"{error}\nThe traces are kept in {kept}.") from None


def suggest(run: Path, *facts: str, to_stderr: bool) -> None:
    """`facts`, then the next command to try."""
    argument = f"./{run}" if str(run).startswith("-") else str(run)
    lines = ["", *facts, "To see why communication is exposed:"]
    for line in [*lines, f"  overlaptrace explain {shlex.quote(argument)}"]:
        click.echo(printable(line), err=to_stderr)
