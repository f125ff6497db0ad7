"""Measure how right and how fast `predict` is, and print Markdown tables.

    PYTHONPATH=. python benchmarks/predict.py --traces FOLDER --work FOLDER [PART]...

The parts are replay, inference, laws, reruns, pairs, speed and size. `--traces` holds
the traces of `make traces`. Launches and generated inputs are kept in `--work` for reuse.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import numpy as np
import polars as pl
import tiling
from predict_reruns import BASELINE_LINKS, RERUNS, recorded, rerun_figures
from processes import measure

import overlaptrace
from overlaptrace.analysis.changes.options import Options, question_from
from overlaptrace.api import load_simulation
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
_MOVED = "reduce_scatter & label:*DistAdam*"
_PAIRS = (
    # The Adam optimiser's reduce-scatters moved into backward hooks, which no flag says exactly.
    (
        *("kineto/nanogpt_before.json.gz", "kineto/nanogpt_hooks.json.gz"),
        [Options(issue_early=_MOVED), Options(hide=_MOVED)],
    ),
    # The second trace's buckets, of 6.8 MiB, fit a cap of 5 or 6.
    (
        *("nsight/ddp_h100_before.sqlite", "nsight/ddp_h100_small_buckets.sqlite"),
        [Options(bucket_mb=5)],
    ),
)
Row = Sequence[object]


@dataclass(frozen=True)
class Bench:
    traces: Path
    work: Path
    repeats: int
    workloads: tuple[str, ...]
    before: Path | None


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
        simulation = load_simulation(bench.traces / name)
        fits.append(fit := simulation.fit)
        with scoring.blind_to_waits():
            blind = load_simulation(bench.traces / name, settings={"jobs": 1})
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
            true = scoring.waits_of(load_simulation(trace).graph)
            graphs = (
                load_simulation(scoring.without_waits(trace, keep)).graph for keep in (True, False)
            )
            scores = [scoring.recall_and_precision(scoring.waits_of(own), true) for own in graphs]
            yield name, len(true), *(f"{score:.2f}" for pair in scores for score in pair)


def reruns(bench: Bench) -> Iterator[Row]:
    yield (
        *("Change", "Step, ms", "Controlled step", "Controlled gain", "Blind step"),
        *("“Nothing changes”, controlled", "blind", "Within 3 % and 20 %"),
    )
    for rerun in (each for each in RERUNS if each.workload in bench.workloads):
        own = pl.DataFrame(rerun_figures(bench.work, rerun, bench.repeats))
        step = {key: 100 * (own[key] / own["after"] - 1) for key in own.columns}
        gain = (own["unchanged"] - own["controlled"]) / (own["before_controlled"] - own["after"])
        held = (step["controlled"].abs() <= 3) & ((gain - 1).abs() <= 0.2)
        yield (
            f"`{rerun.workload}`, {rerun.name}",
            " → ".join(f"{median(own[key]) / 1e6:,.0f}" for key in ("before", "after")),
            spread(step["controlled"]),
            spread(100 * (gain - 1), 0),
            *(spread(step[key]) for key in ("blind", "before_controlled", "before")),
            f"{held.sum()} of {len(held)}",
        )


def pairs(bench: Bench) -> Iterator[Row]:
    """Real changes on H100s. Each trace is one rank of one launch."""
    yield "Pair", "Measured gain", "Asked", "Predicted gain", "Range"
    for before, after, questions in _PAIRS:
        old, new = (load_simulation(bench.traces / name) for name in (before, after))
        measured = (old.measured.step_ns - new.measured.step_ns) / 1e6
        for options in questions:
            own = overlaptrace.predict(old, **options)
            yield (
                f"`{Path(after).name.partition('.')[0]}`",
                f"{measured:.2f} ms of {old.measured.step_ns / 1e6:.1f}",
                f"`{own.changes[0]}`",
                f"{'≤ ' * own.gain_is_bound}{own.gain_ns / 1e6:.2f} ms",
                " to ".join(f"{each / 1e6:.2f}" for each in own.gain_range_ns),
            )


def laws(bench: Bench) -> Iterator[Row]:
    """The largest move of the wrong sign in the replays themselves, before a sign is enforced."""
    yield "Trace", "Wrong way, of the step"
    slower = [{"link": "0.5x"}, {"link": "0.1x"}, {"scale": "*=1.25"}, {"host": "0.5x"}]
    faster = [{"link": "4x"}, {"scale": "*=0.5"}, {"host": "2x"}]
    for name in (*TUNED_ON, *HELD_BACK):
        graph, wrong = load_simulation(bench.traces / name), 0.0
        for options in (*slower, *faster):
            after = graph.timing_after(question_from(options).changes).step_ns
            wrong = max(wrong, (1 if options in faster else -1) * error(after, graph.base.step_ns))
        yield f"`{Path(name).name.partition('.')[0]}`", f"{wrong:.2f} %"


def _timed(bench: Bench, checkout: Path, *arguments: str | Path) -> tuple[float, int]:
    """One run from an empty cache: its time, and then in another the peak of all processes."""
    cache, runs = bench.work / "cache", []
    variables = {"OVERLAPTRACE_CACHE_DIR": str(cache), "PYTHONPATH": str(checkout)}
    for memory in (False, True):
        shutil.rmtree(cache, ignore_errors=True)
        command = [sys.executable, "-P", "-m", "overlaptrace", *arguments]
        runs.append(measure(command, variables, memory=memory))
    return runs[0].seconds, runs[1].peak_bytes


def speed(bench: Bench) -> Iterator[Row]:
    """Beside the checkout given by --before, in turns. The older one takes no unprofiled step."""
    yield "Input", "Command", "Time", "Against the older", "Memory", "Against the older"
    million, ranks = bench.work / "million.json", bench.work / "ranks-256"
    if not million.exists():
        tiling.tile_kineto(bench.traces / "kineto/recsys_2022.json.gz", million, 10)
    if not ranks.exists():
        simulate(DDP(ranks=256, layers=2, steps=3)).write(ranks)
    if not (collectives := bench.work / "collectives").exists():
        tiling.many_collectives(collectives, 200_000)
    link = ["predict", "--link", "2x"]
    for path in (million, ranks, collectives, bench.traces / "kineto/nanogpt_8_ranks"):
        step = f"{0.95 * overlaptrace.analyze(path).summary.step_time_ns / 1e6:.0f}ms"
        for words in (link, [*link, "--unprofiled-step", step], ["explain"]):
            sides = [(Path(__file__).parents[1], words), (bench.before, words[:3])]
            runs = [
                [_timed(bench, checkout, *own, path) for checkout, own in sides if checkout]
                for _ in range(bench.repeats)
            ]
            (seconds, memory), *older = np.median(runs, axis=0)
            ratios = [f"{each:.2f} ×" for own in older for each in (seconds, memory) / own]
            time, size = f"{seconds:.1f} s", f"{memory / 1e6:,.0f} MB"
            yield path.name, f"`{' '.join(words)}`", time, *ratios[:1], size, *ratios[1:]


def size(bench: Bench) -> Iterator[Row]:
    yield "Folder", "Lines", "In the older"
    for name in ("graph", "changes", "costs"):
        checkouts = filter(None, (Path(__file__).parents[1], bench.before))
        files = ((each / "overlaptrace/analysis" / name).rglob("*.py") for each in checkouts)
        yield name, *(sum(file.read_text().count("\n") for file in own) for own in files)


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part for part in (replay, inference, laws, reruns, pairs, speed, size)
}


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--repeats", type=click.IntRange(min=1), default=2, show_default=True)
@click.option("--workload", "workloads", type=click.Choice(list(BASELINE_LINKS)), multiple=True)
@click.option("--before", type=click.Path(exists=True, path_type=Path), help="An older checkout.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(
    traces: Path,
    work: Path,
    repeats: int,
    workloads: tuple[str, ...],
    before: Path | None,
    parts: tuple[str, ...],
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(traces, work, repeats, workloads or tuple(BASELINE_LINKS), before)
    for part in parts or PARTS:
        for number, row in enumerate(PARTS[part](bench)):
            click.echo(f"| {' | '.join(map(str, row))} |")
            if not number:
                click.echo(f"|---|{'--:|' * (len(row) - 1)}")
        click.echo()


if __name__ == "__main__":
    main()
