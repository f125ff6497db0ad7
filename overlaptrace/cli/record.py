"""`overlaptrace record`."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, config_option, format_option, stacked
from overlaptrace.cli.failure import Reply

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings
    from overlaptrace.profiling.experiments.recording import Recorded, Repeats
    from overlaptrace.profiling.experiments.variants import Design
    from overlaptrace.profiling.in_job.plan import ProfilerName

_STANDARD_OUTPUT = Path("-")
_LAUNCHES = click.IntRange(min=1, max=10_000)

sync_events_option = click.option(
    "--sync-events/--no-sync-events",
    default=None,
    help="Record which CUDA event each wait is for [default: with torch, not with nsight].",
)
emulate_options = stacked(
    click.option(
        "--emulate",
        type=int,
        metavar="N",
        help="Run one process as a rank of N, on one GPU or none, and end it once it is measured.",
    ),
    click.option("--emulate-rank", type=int, metavar="R", help="Which rank that is [default: 0]."),
)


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
@click.option("--step-range", metavar="REGEX", help="A step ends with a range of this name.")
@click.option("--step-module", metavar="CLASS", help="A step ends with this module's forward pass.")
@sync_events_option
@click.option(
    "--stacks", is_flag=True, help="Record modules and Python stacks too, which slows the host."
)
@click.option("--stop", is_flag=True, help="End the job once it has been captured and timed.")
@emulate_options
@click.option(
    "--link",
    "links",
    metavar="[AXIS=]LINK",
    multiple=True,
    help="Between emulated ranks: 50GB/s, h100, h100+ib400, or a file of nccl-tests.",
)
@click.option("--repeats", type=_LAUNCHES, metavar="N", help="Launches of each variant, in turn.")
@click.option(
    "--max-repeats", type=_LAUNCHES, metavar="N", help="Add launches until the verdict is clear."
)
@click.option(
    "--sweep",
    "sweeps",
    metavar="NAME=A,B,...",
    multiple=True,
    help="A variant for each value, which sets the variable NAME and replaces {NAME}.",
)
@click.option(
    "--ref", "refs", metavar="REF", multiple=True, help="A variant for each commit, the base first."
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
    step_range: str | None,
    step_module: str | None,
    sync_events: bool | None,
    stacks: bool,
    stop: bool,
    emulate: int | None,
    emulate_rank: int | None,
    links: tuple[str, ...],
    repeats: int | None,
    max_repeats: int | None,
    sweeps: tuple[str, ...],
    refs: tuple[str, ...],
    figures: Path | None,
    output_format: str,
    config: Path | None,
) -> int:
    """Profile an unmodified PyTorch job, or compare variants of it.

    Steps are found from its optimiser. Standard output stays the job's own, so a program should
    read --brief or --format json from a --figures file; an error in JSON is its last line. On
    several nodes, run this on each with the same --out. An experiment carries on from what --out
    holds.

    \b
    overlaptrace record -- torchrun --nproc-per-node 2 train.py
    overlaptrace record --emulate 512 --link h100+ib400 -- python train.py
    overlaptrace record --delay 60 --duration 2 -- python serve.py
    overlaptrace record --ref main --ref HEAD --repeats 5 --stop -- torchrun train.py
    overlaptrace record --sweep MB=1,25 --repeats 3 --stop -- torchrun train.py --bucket-mb {MB}
    """
    from overlaptrace.parsers.nsight.binary import find_nsys
    from overlaptrace.profiling.emulation import plan_emulation
    from overlaptrace.profiling.experiments.recording import record
    from overlaptrace.profiling.experiments.variants import Design
    from overlaptrace.profiling.options import capture_plan, read_ranks
    from overlaptrace.settings import load_settings
    from overlaptrace.support.errors import ExitCode

    settings = load_settings(config)
    design = Design(job, sweeps, refs)
    plan = capture_plan(
        profiler=profiler,
        nsys=find_nsys(settings.nsys, "--profiler nsight") if profiler == "nsight" else None,
        sync_events=sync_events,
        stacks=stacks,
        ranks=read_ranks(ranks),
        skip=skip,
        steps=steps,
        delay=delay,
        duration=duration,
        step_range=step_range,
        step_module=step_module,
        stop=stop,
        emulation=plan_emulation(emulate, emulate_rank, links),
    )
    launches = _repeats(design, repeats, max_repeats, settings)
    _check_figures(figures)
    Reply.current().is_shared = True
    recorded = record(design, plan, out, launches, _say)
    if recorded.shows_figures:
        _show(recorded, design, settings, output_format, figures)
    else:
        _say("The node of the first profiled rank shows the figures.")
    return ExitCode.INTERRUPTED if recorded.interrupted else ExitCode.SUCCESS


def _repeats(
    design: "Design", least: int | None, most: int | None, settings: "Settings"
) -> "Repeats | None":
    """None for a plain recording."""
    from overlaptrace.profiling.experiments.recording import Repeats
    from overlaptrace.support.errors import InputError

    if most is None:
        if least is None and not design.has_variants:
            return None
        least = least or settings.gate.launches or 1
        return Repeats(least, least, lambda runs: True)
    if len(design) < 2:
        raise InputError(
            "--max-repeats needs variants to compare.", "Give --sweep, or --ref twice."
        )
    if least is not None and least > most:
        raise InputError(f"--repeats {least} is more than --max-repeats {most}.")
    from overlaptrace.cli.experiment import is_clear
    from overlaptrace.regression.experiments.stopping import FIRST_LOOK

    first = min(max(least or 0, FIRST_LOOK), most)

    def is_settled(runs: Sequence[Path]) -> bool:
        clear = is_clear(runs, settings, looks=most - first, by_ranking=design.is_sweep)
        _say("The verdict is clear." if clear else "The verdict is not clear yet.")
        return clear

    return Repeats(first, most, is_settled)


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
        raise InputError.about(
            path, "would_overwrite", "it exists already.", "Give --figures a new file, or -."
        )
    make_folder(path.parent)
    check_writable(path.parent)


def _show(
    recorded: "Recorded",
    design: "Design",
    settings: "Settings",
    output_format: str,
    figures: Path | None,
) -> None:
    from overlaptrace.cli.experiment import print_experiment
    from overlaptrace.cli.figures import print_figures, suggest
    from overlaptrace.output.files import write_text

    runs = [each.folder.path for each in recorded.variants if each.name not in recorded.failures]

    def show() -> None:
        if len(design) > 1:
            print_experiment(recorded, settings, output_format, judges=not design.is_sweep)
        else:
            print_figures(runs, settings, output_format)

    if figures is None or figures == _STANDARD_OUTPUT:
        with redirect_stdout(sys.stdout if figures else sys.stderr):
            show()
    else:  # The file comes first, since a reader such as `head` may end this command.
        with redirect_stdout(io.StringIO()) as kept, redirect_stderr(io.StringIO()) as warnings:
            show()
        write_text(figures, kept.getvalue())
        click.echo(warnings.getvalue(), nl=False, err=True)
    suggest(runs[-1], f"Saved in {recorded.folder}.", to_stderr=True)
