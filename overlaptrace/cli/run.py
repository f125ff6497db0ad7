"""`overlaptrace run`."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, config_option, format_option
from overlaptrace.cli.failure import Reply
from overlaptrace.cli.record import emulate_options, sync_events_option

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings
    from overlaptrace.profiling.in_job.plan import ProfilerName

_ONE_OR_MORE = click.IntRange(min=1)


@click.command("run", context_settings={"show_default": True})
@click.argument("name", metavar="[WORKLOAD]", default="mtp-1f1b")
@click.option(
    "--variant",
    "variants",
    metavar="NAME",
    multiple=True,
    help="Repeat for several [default: all].",
)
@click.option("--profiler", type=click.Choice(["torch", "nsight"]), default="torch")
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto is cuda if every rank can have a GPU.",
)
@click.option(
    "--ranks", type=_ONE_OR_MORE, help="Processes [default: 2, or what torchrun or srun started]."
)
@click.option("--steps", type=_ONE_OR_MORE, default=5, help="Steps to profile.")
@click.option("--warmup", type=click.IntRange(min=0), default=2, help="Steps before those.")
@click.option(
    "--repeats",
    type=_ONE_OR_MORE,
    help="Launches of each variant, in turn [default: the setting gate.launches, or 1].",
)
@emulate_options
@click.option(
    "--link",
    "links",
    metavar="LINK",
    multiple=True,
    help="With --emulate, any link, such as h100+ib400. Else a CPU's rate, such as 200MB/s, or "
    "none [default on a CPU: the workload's].",
)
@click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="A setting of the workload."
)
@click.option("--out", type=PATH, metavar="DIR", help="[default: a new runs/WORKLOAD-TIME]")
@click.option(
    "--timeout",
    type=click.IntRange(min=1, max=86_400),
    default=120,
    metavar="SECONDS",
    help="A launch without progress for this long has hung.",
)
@sync_events_option
@click.option("--no-report", is_flag=True, help="Write no report.html.")
@format_option()
@config_option
def command(
    *,
    name: str,
    variants: tuple[str, ...],
    profiler: "ProfilerName",
    device: str,
    ranks: int | None,
    steps: int,
    warmup: int,
    repeats: int | None,
    emulate: int | None,
    emulate_rank: int | None,
    links: tuple[str, ...],
    assignments: tuple[str, ...],
    out: Path | None,
    timeout: int,
    sync_events: bool | None,
    no_report: bool,
    output_format: str,
    config: Path | None,
) -> None:
    """Profile a workload's variants and compare them.

    WORKLOAD is a name from `overlaptrace list` (default mtp-1f1b), or module:attribute.
    For several nodes, start it with `torchrun ... -m overlaptrace run`, or with srun.
    """
    from overlaptrace.parsers.nsight.binary import find_nsys
    from overlaptrace.profiling.in_job.plan import CapturePlan
    from overlaptrace.profiling.options import records_sync_events
    from overlaptrace.profiling.workloads import plan as planning
    from overlaptrace.profiling.workloads.cluster import find_cluster
    from overlaptrace.profiling.workloads.device import choose_device, choose_emulation
    from overlaptrace.profiling.workloads.runner import run
    from overlaptrace.profiling.workloads.workload import Workload
    from overlaptrace.settings import load_settings

    settings = load_settings(config)
    planning.check_torch()
    nsys = find_nsys(settings.nsys, "--profiler nsight") if profiler == "nsight" else None
    workload = Workload(name)
    emulation = choose_emulation(workload, emulate, emulate_rank, links, device)
    cluster = find_cluster(ranks, timeout, emulation)
    Reply.current().is_given = not cluster.leads  # The processes share one standard output.
    with cluster.sharing_failures():
        chosen = choose_device(device, cluster)
        setup = planning.Setup(
            workload=name,
            settings=planning.choose_settings(workload, assignments, chosen.kind),
            device=chosen.kind,
            gpu=chosen.gpu,
            link_rate=None if emulation else planning.choose_link(workload, links, chosen.kind),
            world_size=cluster.world_size,
        )
        plan = CapturePlan(
            profiler=profiler,
            nsys=nsys,
            sync_events=records_sync_events(profiler, sync_events),
            # Only the workload's own ranges can show the time that its link holds a transfer.
            marks_transfers=workload.link_rate is not None or emulation is not None,
            emulation=emulation,
            ranks=[emulation.rank] if emulation else None,
            skip=warmup,
            steps=steps,
            timed_steps=0,
        )
        names = planning.choose_variants(workload, variants, setup)
        if cluster.leads and chosen.reason is not None:
            click.echo(f"--device auto chose {chosen.kind}: {chosen.reason}.", err=True)
        launches = repeats or settings.gate.launches or 1
        folder = run(
            workload, names, setup, plan, cluster, out=out, repeats=launches, timeout_s=timeout
        )
    if cluster.leads:
        _show([folder / variant for variant in names], settings, output_format, no_report)


def _show(runs: list[Path], settings: "Settings", output_format: str, no_report: bool) -> None:
    from overlaptrace.cli.figures import print_figures, suggest

    facts = [f"Saved in {runs[0].parent}."]
    if not no_report and (report := _write_report(runs, settings)):
        facts.append(f"Report: {report}")
    print_figures(runs, settings, output_format)
    suggest(runs[-1], *facts, to_stderr=output_format != "table")


def _write_report(runs: list[Path], settings: "Settings") -> Path | None:
    from overlaptrace.model.warnings import Code, TraceWarning
    from overlaptrace.output.render.terminal import print_warnings

    names = ("report.html" if number == 1 else f"report-{number}.html" for number in count(1))
    report = next(path for name in names if not (path := runs[0].parent / name).exists())
    try:
        from dashboards import write_report

        write_report([[run] for run in runs], report, settings=settings)
    except Exception as error:  # noqa: BLE001 - the run is saved and its figures are shown
        message = (
            f"{report} could not be written ({type(error).__name__}: {error}). "
            "The run is unharmed; try `overlaptrace report`."
        )
        print_warnings([TraceWarning(Code.NO_REPORT, message)])
        return None
    return report
