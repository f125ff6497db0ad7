from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import (
    PATH,
    format_option,
    print_result,
    reading_options,
    unprofiled_step_option,
)

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings


@click.command("explain", short_help="Where a step's time goes, and what each fix would gain.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("--all", "every_row", is_flag=True, help="Show every row, not one screen's worth.")
@click.option(
    "--by",
    type=click.Choice(["axis", "phase", "label", "rank", "collective", "module", "source"]),
    help="Show exposed time summed by this, in place of the other tables.",
)
@click.option(
    "--link",
    metavar="[AXIS=]LINK",
    multiple=True,
    help="The job's link, such as h100+ib400, to find transfers that are too slow for it.",
)
@unprofiled_step_option
@format_option()
@reading_options
def command(
    paths: tuple[Path, ...],
    every_row: bool,
    by: str | None,
    link: tuple[str, ...],
    unprofiled_step: tuple[str, ...],
    output_format: str,
    settings: "Settings",
) -> None:
    """Where a step's time goes, why communication is exposed, and what each fix would gain.

    PATH is a trace, a folder of traces or a run folder. Give all ranks to have waiting told apart
    from transfer.

    Findings are ranked by what a replay of their remedy gains in one step. Gains do not add up.
    ≤ marks a bound, and "Candidate" a remedy that the trace cannot prove to apply. Modules and
    lines need `record --stacks`, or torch.profiler's with_stack=True.
    """
    from overlaptrace.api import can_be_replayed, explain_graph
    from overlaptrace.output.analysis.explanation import explanation_csv, explanation_document
    from overlaptrace.output.analysis.user_code import why_no_code
    from overlaptrace.output.render.terminal import console

    if by and output_format == "brief":
        raise click.UsageError("--brief has no table for --by. Use --format csv for it instead.")
    explanation, graph = explain_graph(paths, None, settings, None, link, unprofiled_step)
    is_replayed = output_format != "brief" or can_be_replayed(graph)
    del graph  # Printing needs the room.
    if output_format in ("json", "brief", "csv") and (reason := why_no_code(explanation, by)):
        click.echo(reason, err=True)
    width = console().width if output_format == "table" else 120
    print_result(
        output_format,
        explanation,
        partial(explanation_document, every_row=every_row, width=width, by=by),
        partial(explanation_csv, by=by),
        [paths],
        can_be_replayed=is_replayed,
    )
