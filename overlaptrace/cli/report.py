"""`overlaptrace report`."""

from collections.abc import Sequence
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

    Trace files given together are the ranks of one run. Each folder or saved result is a run of
    its own, and a run of several variants stands for all of them. With --history, a folder of
    saved results or of runs stands for all that it holds.
    """
    from dashboards import write_report
    from overlaptrace.output.files import refuse_to_overwrite
    from overlaptrace.output.terminal import print_warnings
    from overlaptrace.support.errors import InputError
    from overlaptrace.support.text import printable

    if output.is_dir():
        raise InputError(f"{output}: this is a folder. Name a file, such as report.html.")
    # A folder's own earlier report is no input, and may be written again.
    inside = (each for path in paths for each in path.rglob("*") if each.suffix != ".html")
    refuse_to_overwrite(output, [*paths, *inside])
    if history:
        from dashboards.history import write_history

        warnings = write_history(_sides(paths, history), output, settings=settings)
    else:
        warnings = write_report(_sides(paths, history), output, settings=settings)
    print_warnings(warnings)
    click.echo(f"Report: {printable(str(output))}", err=not output.is_file())


def _sides(paths: Sequence[Path], history: bool) -> list[list[Path]]:
    """The trace files make one side, which stands where the first of them was given."""
    from overlaptrace.runs.discovery import is_saved_result, split_variants

    sides: list[list[Path]] = []
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            sides += [[each] for each in (history and _results_in(path)) or split_variants(path)]
        elif history or is_saved_result(path):
            sides.append([path])
        else:
            if not files:
                sides.append(files)
            files.append(path)
    return sides


def _results_in(folder: Path) -> list[Path]:
    from overlaptrace.runs.discovery import is_saved_result, natural_order
    from overlaptrace.runs.folder import read_manifest
    from overlaptrace.support.errors import InputError

    if read_manifest(folder) is not None:
        return []
    entries = sorted(folder.iterdir(), key=natural_order)
    results = {each for each in entries if is_saved_result(each) or read_manifest(each) is not None}
    # A failed `analyze > FILE` leaves an empty file, which must not pass for a quiet commit.
    empty = {each for each in folder.glob("*.json") if each.is_file() and not each.stat().st_size}
    if results and empty:
        raise InputError(f"{min(empty)}: this result is empty. Save it again, or remove it.")
    return [each for each in entries if each in results]
