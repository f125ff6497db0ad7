"""Measure how right and how fast `predict` is, and print Markdown tables.

    PYTHONPATH=. python benchmarks/predict.py --traces FOLDER --work FOLDER [PART]...

The parts are replay, inference, simulated, reruns, hooks, events and ranks. `--traces` holds the
real traces of docs/predict.md. Launches and generated inputs are kept in `--work` for reuse.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import click
import numpy as np
import polars as pl
import tiling
from predict_reruns import BASELINE_LINKS, RERUNS, recorded, rerun_figures
from processes import measure

import overlaptrace
from overlaptrace.analysis.graph.changes.options import Options
from tests.graph import scoring
from tests.simulator import DDP, simulate

TUNED_ON = (
    *("nsight/ddp_2_ranks.sqlite", "nsight/sendrecv_on_compute_stream.sqlite"),
    *("kineto/dlrm_8_ranks", "kineto/deepseek_dualpipe.json.gz", "kineto/recsys_2022.json.gz"),
    *("kineto/ddp_collective_args.json.gz", "kineto/rocm_resnet_ddp.json.gz"),
    "kineto/two_of_128_ranks",
)
HELD_BACK = (
    *("nsight/ddp_h100_before.sqlite", "nsight/ddp_h100_small_buckets.sqlite"),
    *("kineto/nanogpt_before.json.gz", "kineto/nanogpt_hooks.json.gz", "kineto/nanogpt_8_ranks"),
)
Row = Sequence[object]


@dataclass(frozen=True)
class Bench:
    traces: Path
    work: Path
    repeats: int
    workloads: tuple[str, ...]


def error(found: float, true: float) -> float:
    return 100 * (found / true - 1)


def spread(values: Iterable[float], decimals: int = 1) -> str:
    ordered = sorted(values)
    low, high = (f"{ordered[at]:+.{decimals}f}" for at in (0, -1))
    return f"{low} %" if low == high else f"{low} to {high} %"


def replay(bench: Bench) -> Iterator[Row]:
    yield "Trace", "Step", "Worst step", "Exposed", "Unexplained", "Step, if no wait is found"
    fits = []
    for name in (*TUNED_ON, *HELD_BACK):
        simulation = overlaptrace.load_graph(bench.traces / name)
        fits.append(fit := simulation.fit)
        with scoring.blind_to_waits():
            blind = overlaptrace.load_graph(bench.traces / name, settings={"jobs": 1})
        notes = " (held back)" * (name in HELD_BACK) + " (refused)" * bool(simulation.refusal)
        yield (
            f"`{Path(name).name.partition('.')[0]}`{notes}",
            *(spread([each], 2) for each in (fit.step_error_pct, fit.worst_step_error_pct)),
            spread([fit.exposed_error_pct or 0]),
            f"{fit.unexplained_pct:.1f} %",
            spread([blind.fit.step_error_pct], 2) + ", refused" * bool(blind.refusal),
        )
    errors = [(f.step_error_pct, f.worst_step_error_pct, f.exposed_error_pct or 0) for f in fits]
    yield (
        "Median size",
        *(f"{each:.2f} %" for each in np.median(np.abs(errors), axis=0)),
        "",
        "",
    )


def inference(bench: Bench) -> Iterator[Row]:
    yield "Job", "Waits", "Recall", "Precision", "Recall, no calls", "Precision, no calls"
    link = BASELINE_LINKS["mtp-1f1b"]
    paths = {
        "`ddp_2_ranks`, real": bench.traces / "nsight/ddp_2_ranks.sqlite",
        "`mtp-1f1b`, on a CPU": recorded(bench.work, "mtp-1f1b", "baseline", link, 0),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, job in scoring.JOBS.items():
            paths[f"{name}, simulated"] = simulate(job).write(Path(folder, name))
        for name, path in paths.items():
            trace = overlaptrace.load(path)
            true = scoring.waits_of(overlaptrace.load_graph(trace).graph)
            graphs = (
                overlaptrace.load_graph(scoring.without_waits(trace, keep)).graph
                for keep in (True, False)
            )
            scores = [scoring.recall_and_precision(scoring.waits_of(own), true) for own in graphs]
            yield name, len(true), *(f"{score:.2f}" for pair in scores for score in pair)


def simulated(bench: Bench) -> Iterator[Row]:
    """Each line covers all jobs, with waits recorded in full, without their source, or not."""
    yield "Change", "Predictions", "Step error", "Gain error", "“Nothing changes”"
    found = []
    for seed, job in (
        (seed, job) for seed in range(bench.repeats) for job in scoring.JOBS.values()
    ):
        for name, traced, options, changed in scoring.trials(replace(job, seed=100 + seed)):
            run, true = simulate(traced), simulate(changed).step_ns
            for waits in ("recorded", "stream", "none"):
                with tempfile.TemporaryDirectory() as folder:
                    path = run.write(folder, waits=waits)
                    own = overlaptrace.predict(
                        path, settings={"cache": False, "jobs": 1}, **options
                    )
                step, gain = (
                    error(own.predicted_step_ns, true),
                    error(own.gain_ns, run.step_ns - true),
                )
                found.append((name, step, gain, error(run.step_ns, true)))
    frame = pl.DataFrame(found, ["name", "step", "gain", "nothing"], orient="row")
    for (name,), own in frame.partition_by("name", as_dict=True).items():
        yield name, own.height, *(spread(own[key]) for key in ("step", "gain", "nothing"))


def reruns(bench: Bench) -> Iterator[Row]:
    yield (
        *("Change", "Step, ms", "Controlled step", "Controlled gain", "Blind step"),
        *("“Nothing changes”, controlled", "blind"),
    )
    for rerun in (each for each in RERUNS if each.workload in bench.workloads):
        own = pl.DataFrame(rerun_figures(bench.work, rerun, bench.repeats))
        step = {key: 100 * (own[key] / own["after"] - 1) for key in own.columns}
        gain = (own["unchanged"] - own["controlled"]) / (own["before_controlled"] - own["after"])
        yield (
            f"`{rerun.workload}`, {rerun.name}",
            " → ".join(f"{median(own[key]) / 1e6:,.0f}" for key in ("before", "after")),
            spread(step["controlled"]),
            spread(100 * (gain - 1), 0),
            *(spread(step[key]) for key in ("blind", "before_controlled", "before")),
        )


def hooks(bench: Bench) -> Iterator[Row]:
    """A real change on H100s: the Adam optimiser's reduce-scatters moved into backward hooks."""
    yield "", "Step", "Gain", "Range"
    before, after = (
        overlaptrace.load_graph(bench.traces / f"kineto/nanogpt_{name}.json.gz")
        for name in ("before", "hooks")
    )
    old, new = before.measured.step_ns / 1e6, after.measured.step_ns / 1e6
    yield "Measured", f"{old:.2f} → {new:.2f} ms", f"{old - new:.2f} ms", ""
    moved = "reduce_scatter & label:*DistAdam*"
    for options in (Options(issue_early=moved), Options(hide=moved)):
        own = overlaptrace.predict(before, **options)
        yield (
            f"`{own.changes[0]}`",
            f"{own.predicted_step_ns / 1e6:.2f} ms",
            f"{'≤ ' * own.gain_is_bound}{own.gain_ns / 1e6:.2f} ms",
            " to ".join(f"{each / 1e6:.2f}" for each in own.gain_range_ns),
        )


def _timed(bench: Bench, *arguments: str | Path) -> tuple[float, int]:
    """The median time from an empty cache. One more run gives the peak memory of all processes."""
    cache, runs = bench.work / "cache", []
    for number in range(1 + bench.repeats):
        shutil.rmtree(cache, ignore_errors=True)
        command = [sys.executable, "-m", "overlaptrace", *arguments]
        runs.append(measure(command, {"OVERLAPTRACE_CACHE_DIR": str(cache)}, memory=not number))
    return median(run.seconds for run in runs[1:]), runs[0].peak_bytes


def events(bench: Bench) -> Iterator[Row]:
    yield "Command", "Time", "Against `analyze`", "Memory"
    path = bench.work / "million.json"
    if not path.exists():
        tiling.tile_kineto(bench.traces / "kineto/recsys_2022.json.gz", path, 10)
    base = None
    for command, *options in (["analyze"], ["predict"], ["predict", "--link", "2x"]):
        seconds, memory = _timed(bench, command, path, *options)
        base = base or seconds
        words = " ".join([command, *options])
        yield f"`{words}`", f"{seconds:.1f} s", f"{seconds / base:.1f} ×", f"{memory / 1e6:,.0f} MB"


def ranks(bench: Bench) -> Iterator[Row]:
    yield "Ranks", "Time", "For each rank", "Memory"
    for count in (64, 256, 1024):
        folder = bench.work / f"ranks-{count}"
        if not folder.exists():
            simulate(DDP(ranks=count, layers=2, steps=3)).write(folder)
        seconds, memory = _timed(replace(bench, repeats=1), "predict", folder, "--link", "2x")
        yield (
            count,
            f"{seconds:.1f} s",
            f"{1000 * seconds / count:.0f} ms",
            f"{memory / 1e6:,.0f} MB",
        )


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part for part in (replay, inference, simulated, reruns, hooks, events, ranks)
}


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--repeats", type=click.IntRange(min=1), default=2, show_default=True)
@click.option("--workload", "workloads", type=click.Choice(list(BASELINE_LINKS)), multiple=True)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(
    traces: Path, work: Path, repeats: int, workloads: tuple[str, ...], parts: tuple[str, ...]
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(traces, work, repeats, workloads or tuple(BASELINE_LINKS))
    for part in parts or PARTS:
        for number, row in enumerate(PARTS[part](bench)):
            click.echo(f"| {' | '.join(map(str, row))} |")
            if not number:
                click.echo(f"|---|{'--:|' * (len(row) - 1)}")
        click.echo()


if __name__ == "__main__":
    main()
