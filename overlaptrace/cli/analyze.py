from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options
from overlaptrace.support.imports import needed_soon

if TYPE_CHECKING:
    from overlaptrace.model.results import Analysis
    from overlaptrace.model.settings import Settings


@click.command("analyze", short_help="Overlap and exposed communication, by rank and step.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("--all", "every_row", is_flag=True, help="Show every rank and step in the table.")
@format_option()
@reading_options
def command(
    paths: tuple[Path, ...], every_row: bool, output_format: str, settings: "Settings"
) -> None:
    """Overlap and exposed communication for each rank, for each step and overall.

    PATH is a torch.profiler trace, an Nsight Systems report or export, a folder of them, a folder
    of such folders, or a run folder. The output of --format json can stand for the traces in
    compare, gate and report; that of --brief cannot.
    """
    from overlaptrace.api import analyze

    needed_soon("overlaptrace.output.analysis.figures", "overlaptrace.output.render.terminal")
    print_analysis(analyze(paths, settings=settings), paths, output_format, every_row)


def print_analysis(
    analysis: "Analysis", paths: Sequence[Path], output_format: str, every_row: bool = False
) -> None:
    from overlaptrace.output.analysis.figures import analysis_csv, analysis_document

    document = partial(analysis_document, every_row=every_row)
    print_result(output_format, analysis, document, analysis_csv, [paths])
