"""`overlaptrace report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, reading_options

if TYPE_CHECKING:
    from overlaptrace.model.settings import Limits, Settings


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
    from dashboards import write_report
    from overlaptrace.output.files import refuse_to_overwrite
    from overlaptrace.output.render.terminal import print_warnings
    from overlaptrace.support.text import printable

    refuse_to_overwrite(output, paths)
    sides = _sides(paths, history, settings.limits)
    if history:
        from dashboards.history import write_history

        warnings = write_history(sides, output, settings=settings)
    else:
        warnings = write_report(sides, output, settings=settings)
    print_warnings(warnings)
    click.echo(f"Report: {printable(str(output))}", err=not output.is_file())


def _sides(paths: Sequence[Path], history: bool, limits: "Limits") -> list[list[Path]]:
    """The trace files make one side, which stands where the first of them was given."""
    from overlaptrace.runs.discovery import is_folder, split_history, split_variants
    from overlaptrace.runs.saved_result import is_saved_result

    sides: list[list[Path]] = []
    files: list[Path] = []
    for path in paths:
        if is_folder(path, limits):
            results = split_history(path, limits) if history else []
            sides += [[each] for each in results or split_variants(path, limits)]
        elif history or is_saved_result(path):
            sides.append([path])
        else:
            if not files:
                sides.append(files)
            files.append(path)
    return sides
