"""`overlaptrace calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options
from overlaptrace.cli.compare import skip_steps_option

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings


@click.command("calibrate")
@click.argument("path", type=PATH)
@format_option(brief=False)
@click.option(
    "--launches",
    type=click.IntRange(3, 10_000),
    metavar="N",
    help="Launches a side that you can afford [default: as many as --detect takes].",
)
@click.option(
    "--detect",
    type=click.FloatRange(0, 100, min_open=True),
    default=6.0,
    show_default=True,
    metavar="POINTS",
    help="The fall in overlap to catch nine times in ten.",
)
@skip_steps_option
@reading_options
def command(
    path: Path,
    output_format: str,
    launches: int | None,
    detect: float,
    skip_steps: int | None,
    settings: "Settings",
) -> None:
    """Measure this machine's noise, and print gate settings that suit it.

    PATH holds about 10 launches of one build, as from `overlaptrace run --repeats 10`. Of a run
    of several variants, the baseline is measured.
    """
    from overlaptrace.api import analyze
    from overlaptrace.output.regression.calibration import calibration_csv, calibration_document
    from overlaptrace.regression.calibration import calibrate_result
    from overlaptrace.runs.discovery import split_variants
    from overlaptrace.settings import override

    result = calibrate_result(
        analyze(split_variants(path, settings.limits)[0], settings=settings),
        override(settings.gate, skip_steps=skip_steps),
        launches=launches,
        drop=detect,
    )
    print_result(output_format, result, calibration_document, calibration_csv)
