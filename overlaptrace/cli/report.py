"""`overlaptrace report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, reading_options

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings


@click.command("report", short_help="A dashboard in one HTML file that works offline.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The page to write.")
@click.option("--history", is_flag=True, help="Show each figure across results, such as commits.")
@reading_options
def command(paths: tuple[Path, ...], output: Path, history: bool, settings: "Settings") -> None:
    """Write a dashboard of one run, or of several compared with the first.

    Trace files given together are the ranks of one run, unless each is from another launch, as
    are a before and an after. Each folder or saved result is a run of its own, and a run of
    several variants stands for all of them. With --history, a folder of saved results or of runs
    stands for all that it holds.
    """
    from overlaptrace.output.render.terminal import print_warnings
    from overlaptrace.reporting import report
    from overlaptrace.support.text import printable

    print_warnings(report(paths, output=output, history=history, settings=settings))
    click.echo(f"Report: {printable(str(output))}", err=not output.is_file())
