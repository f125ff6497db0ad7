"""`overlaptrace compare`, and the options that it shares with `gate`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options, stacked

if TYPE_CHECKING:
    from overlaptrace.model.comparison import Comparison
    from overlaptrace.model.settings import Settings

skip_steps_option = click.option(
    "--skip-steps", type=click.IntRange(min=0), metavar="N", help="Warm-up steps to leave out."
)
# Each is named after a field of the gate's settings, and is None unless it is given.
judging_options = stacked(
    click.option(
        "--overlap-tolerance",
        type=click.FloatRange(0, 100),
        metavar="POINTS",
        help="Accepted fall in overlap [default: 3].",
    ),
    click.option(
        "--exposed-tolerance",
        type=click.FloatRange(min=0),
        metavar="PERCENT",
        help="Accepted rise in exposed time [default: 5].",
    ),
    click.option(
        "--step-time-tolerance",
        type=click.FloatRange(min=0),
        metavar="PERCENT",
        help="Accepted rise in step time [default: 5].",
    ),
    click.option(
        "--min-overlap",
        type=click.FloatRange(0, 100),
        metavar="PERCENT",
        help="Budget: the candidate's lowest overlap.",
    ),
    click.option(
        "--max-exposed", metavar="TIME", help="Budget: its most exposed time a step, such as 5ms."
    ),
    click.option(
        "--max-bytes", metavar="SIZE", help="Budget: its most bytes a step, such as 2GB, or 'base'."
    ),
    click.option("--max-calls", metavar="N", help="Budget: its most calls a step, or 'base'."),
    click.option(
        "--same-order", is_flag=True, default=None, help="Budget: its calls keep the base's order."
    ),
    click.option(
        "--budgets-only",
        is_flag=True,
        default=None,
        help="Judge only budgets [with none: no more calls or bytes than the base].",
    ),
    click.option(
        "--strict/--no-strict",
        default=None,
        help="Fail on more exposed time even if the step is faster.",
    ),
    click.option(
        "--drift",
        type=click.FloatRange(0, 100),
        metavar="PERCENT",
        help="How much launches may differ in speed, where too few were recorded [default: 10].",
    ),
    skip_steps_option,
    click.option(
        "--allow",
        type=click.Choice(
            ["device", "world-size", "ranks", "link", "emulation", "steps", "stacks", "kernels"]
        ),
        multiple=True,
        callback=lambda context, parameter, given: given or None,
        help="Judge sides that differ in this. Repeatable.",
    ),
)


def with_gate_options(settings: "Settings", options: dict[str, Any]) -> "Settings":
    from msgspec.structs import replace

    from overlaptrace.settings import override

    return replace(settings, gate=override(settings.gate, **options))


@click.command("compare")
@click.argument("paths", metavar="BASE [CANDIDATE]...", type=PATH, nargs=-1, required=True)
@format_option()
@judging_options
@click.option("--html", type=PATH, metavar="FILE", help="Also write it as a dashboard.")
@reading_options
def command(
    paths: tuple[Path, ...],
    output_format: str,
    html: Path | None,
    settings: "Settings",
    **options: Any,
) -> None:
    """Show variants side by side, with their differences.

    Each path is a trace, a folder of traces, a run folder or a saved result. A run of several
    variants stands for all of them, its baseline first. Regressions are flagged as `gate` would
    flag them, but the exit code stays 0.
    """
    from overlaptrace.api import compare
    from overlaptrace.output.files import refuse_to_overwrite
    from overlaptrace.runs.discovery import split_variants
    from overlaptrace.support.errors import InputError

    base, *candidates = (side for path in paths for side in split_variants(path, settings.limits))
    if not candidates:
        raise InputError.about(
            base,
            "usage",
            "there is nothing to compare it with.",
            "Give a candidate too, or a run of several variants.",
        )
    if html is not None:
        refuse_to_overwrite(html, paths)
    result = compare(base, *candidates, settings=settings, **options)
    try:  # The page comes first, since a reader such as `head` may end this command.
        if html is not None:
            from dashboards import write_report

            sides = [[side] for side in (base, *candidates)]
            write_report(sides, html, settings=with_gate_options(settings, options))
    finally:
        print_comparison(result, [base, *candidates], output_format, sys.exception())


def print_comparison(
    comparison: "Comparison",
    runs: Sequence[Path],
    output_format: str,
    error: BaseException | None = None,
) -> None:
    from overlaptrace.output.regression.comparison import comparison_csv, comparison_document

    sides = [[run] for run in runs]
    print_result(output_format, comparison, comparison_document, comparison_csv, sides, error=error)
