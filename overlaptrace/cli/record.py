"""`overlaptrace record`."""

import secrets
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, config_option, format_option

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings
    from overlaptrace.profiling.in_job.profilers.base import ProfilerName

_STANDARD_OUTPUT = Path("-")


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.argument("job", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--profiler", type=click.Choice(["torch", "nsight"]), default="torch", show_default=True
)
@click.option("--out", type=PATH, metavar="DIR", help="[default: a new runs/record-TIME]")
@click.option("--ranks", metavar="LIST", default="all", help="Such as 0,4-7 [default: all].")
@click.option("--skip", type=click.IntRange(min=1), help="Steps to let pass first [default: 5].")
@click.option("--steps", type=click.IntRange(min=1), help="Steps to capture [default: 8].")
@click.option(
    "--duration", type=float, metavar="SECONDS", help="Capture a time window instead of steps."
)
@click.option(
    "--delay", type=float, metavar="SECONDS", help="From the start of COMMAND to that window."
)
@click.option(
    "--figures",
    type=PATH,
    metavar="FILE",
    help="A new file for the figures, or - for standard output [default: standard error].",
)
@format_option()
@config_option
def command(
    *,
    job: tuple[str, ...],
    profiler: "ProfilerName",
    out: Path | None,
    ranks: str,
    skip: int | None,
    steps: int | None,
    duration: float | None,
    delay: float | None,
    figures: Path | None,
    output_format: str,
    config: Path | None,
) -> int:
    """Profile some steps of an unmodified PyTorch job.

    Steps are found from its optimiser. The job runs to its end, and standard output stays its
    own. On several nodes, run this on each with the same --out.

    \b
    overlaptrace record -- torchrun --nproc-per-node 2 train.py
    overlaptrace record --delay 60 --duration 2 -- python serve.py
    """
    from overlaptrace.parsers.nsight.binary import find_nsys
    from overlaptrace.profiling.in_job.plan import CapturePlan, choose_span
    from overlaptrace.profiling.job import check_command
    from overlaptrace.profiling.recording import default_folder, record
    from overlaptrace.profiling.workloads.values import read_ranks
    from overlaptrace.runs import folder as folders
    from overlaptrace.settings import load_settings
    from overlaptrace.support.errors import ExitCode

    settings = load_settings(config)
    check_command(job)
    _check_figures(figures)
    nsys = find_nsys(settings.nsys, "--profiler nsight") if profiler == "nsight" else None
    chosen, span = read_ranks(ranks), choose_span(skip, steps, delay, duration, time.time())
    ours = out is None or not out.exists()
    folder = out or default_folder()
    plan = CapturePlan(
        folder=str(folder.absolute()),
        profiler=profiler,
        ranks=chosen,
        span=span,
        nsys=nsys,
        owner=secrets.token_hex(8),
    )
    try:
        recorded = record(job, plan, _say)
    finally:
        if ours:
            folders.remove_if_empty(folder)
    if recorded.shows_figures:
        _show(folder, settings, output_format, figures)
    else:
        _say("The node of the first profiled rank shows the figures.")
    return ExitCode.INTERRUPTED if recorded.interrupted else ExitCode.SUCCESS


def _say(line: str) -> None:
    from overlaptrace.support.text import printable

    with suppress(OSError):  # A closed standard error is no reason to abandon the job.
        click.echo(f"overlaptrace: {printable(line)}", err=True)


def _check_figures(path: Path | None) -> None:
    """Now, and not after the hours that the job may take."""
    from overlaptrace.runs.folder import check_writable, make_folder
    from overlaptrace.support.errors import InputError

    if path is None or path == _STANDARD_OUTPUT:
        return
    if path.exists():
        raise InputError(f"{path}: it exists already. Give --figures a new file, or -.")
    make_folder(path.parent)
    check_writable(path.parent)


def _show(folder: Path, settings: "Settings", output_format: str, figures: Path | None) -> None:
    import io

    from overlaptrace.cli.figures import print_figures, suggest
    from overlaptrace.output.files import write_text

    kept = io.StringIO()
    with redirect_stdout({None: sys.stderr, _STANDARD_OUTPUT: sys.stdout}.get(figures, kept)):
        print_figures([folder], settings, output_format)
    if figures is not None and figures != _STANDARD_OUTPUT:
        write_text(figures, kept.getvalue())
    suggest(folder, f"Saved in {folder}.", to_stderr=True)
