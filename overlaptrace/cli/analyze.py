from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options

if TYPE_CHECKING:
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
    of such folders, or a run folder. The JSON output can stand for the traces in compare, gate
    and report.
    """
    from overlaptrace.api import analyze

    analysis = analyze(paths, settings=settings)
    from overlaptrace.output.analysis.figures import analysis_csv, analysis_document

    print_result(
        output_format,
        analysis,
        analysis.warnings,
        document=lambda: analysis_document(analysis, every_row),
        csv=lambda: analysis_csv(analysis),
    )
