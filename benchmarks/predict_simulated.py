"""Judge `predict` by simulated reruns of each change, and print Markdown tables.

    PYTHONPATH=. python benchmarks/predict_simulated.py --work FOLDER [--before CHECKOUT]

Each trial of tests/graph/trials.py runs with five slowdowns under overlap. `predict` sees the trace
of a profiled run, and is told neither the slowdown nor the profiler's cost. The truth is the job
without the profiler, before and after the change, with another seed. Each prediction is made with
the unprofiled step given, and without it. A refusal counts as a miss.

`--work` keeps traces, truths and the older release's answers, for as long as the simulator is
unchanged. An older release is never given the unprofiled step, and where it refuses, its answer
is that nothing changes.
"""

import hashlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import click
import polars as pl

from tests import simulator
from tests.graph.trials import NCCL_TESTS, SIZE_TRIALS, TRIALS, Trial, nccl_tests_output
from tests.simulator import Job, simulate

SLOWDOWNS = (1.0, 1.1, 1.2, 1.3, 1.4)
MODES = ("at_start", "while_covered")
WAITS = ("recorded", "stream", "none")
STEP_WITHIN, GAIN_WITHIN = 0.03, 0.2
CURRENT, BEFORE, NOTHING = "predict", "before", "nothing changes"
Row = Sequence[object]
Record = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One trace, and the trials that share it."""

    trials: list[Trial]
    slowdown: float
    mode: str
    waits: str
    seed: int
    work: Path

    @property
    def traced(self) -> Job:
        return self.job(self.trials[0].traced, "trace")

    @property
    def folder(self) -> Path:
        return self.work / "traces" / _digest(self.traced, self.waits)

    def job(self, job: Job, purpose: str, **fields: Any) -> Job:
        """The job on this case's machine. Each case and purpose has its own seed."""
        seed = zlib.crc32(f"{self.seed} {_name(self.trials[0])} {self.slowdown} {purpose}".encode())
        machine = {"overlap_slowdown": self.slowdown, "slowdown_mode": self.mode, "seed": seed}
        return replace(job, **machine, **fields)

    def entry(self, *key: object) -> Path:
        return self.work / "values" / f"{_digest(*key)}.json"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _name(trial: Trial) -> str:
    return f"{trial.family}, {trial.setting}"


def _title(trial: Trial) -> str:
    return f"{_name(trial)}: {trial.change} {json.dumps(trial.options)}"


def _keep(path: Path, value: object) -> None:
    """Writes by renaming, so that an interrupted run leaves no half of an entry."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _kept(path: Path, compute: Callable[[], object]) -> Any:
    if not path.exists():
        _keep(path, compute())
    return json.loads(path.read_text())


def cases_of(trials: Iterable[Trial], seed: int, work: Path) -> Iterator[Case]:
    """Modes and waits rotate from a place that the job's name fixes, so `--only` keeps them."""
    for name, group in groupby(trials, _name):
        sharing, first = list(group), zlib.crc32(name.encode()) + seed
        for turn, slowdown in enumerate(SLOWDOWNS, first):
            yield Case(sharing, slowdown, MODES[turn % 2], WAITS[turn % 3], seed, work)


def true_step_ns(case: Case, job: Job) -> float:
    """Both sides share a seed, so their noise mostly cancels. More ranks vary less."""
    steps = max(5, 64 // job.ranks) if job.rank_jitter else 8
    job = case.job(job, "truth", steps=steps, warmup_steps=0)
    return _kept(case.entry(job), lambda: simulate(job, profiled=False).steady_step_ns)


def _recorded_steps(case: Case) -> dict[str, int]:
    """Writes the trace, and times the step as `record` does: the median of a few, on the host."""
    profiled = simulate(case.traced)
    profiled.write(case.folder, waits=case.waits)
    unprofiled = simulate(case.job(case.traced, "record", steps=4), profiled=False)
    return {
        key: round(median(b[0] - a[0] for a, b in pairwise(run.steps(0))))
        for key, run in (("profiled", profiled), ("unprofiled", unprofiled))
    }


def answers(path: str, questions: list[dict]) -> list[dict]:
    """What `predict` says to each set of options. An older release runs this source too."""
    import overlaptrace

    settings, found = {"cache": False, "jobs": 1}, []
    # Given a path, `predict` checks its options before it reads, which spares a refused read.
    source = path if len(questions) == 1 else overlaptrace.load_graph(path, settings=settings)
    for options in questions:
        try:
            own = overlaptrace.predict(source, settings=settings, **options)
        except (overlaptrace.InputError, TypeError) as error:
            found.append({"refusal": str(error)})
            continue
        low, high = own.gain_range_ns
        figures = {"step": own.predicted_step_ns, "gain": own.gain_ns, "low": low, "high": high}
        found.append(figures | {"bound": own.gain_is_bound})
    return found


def options_of(case: Case, trial: Trial) -> dict:
    """The trial's options, with the file that they name written out."""
    if NCCL_TESTS not in (link := str(trial.options.get("link"))):
        return trial.options
    path = case.folder.with_suffix(".log")
    path.write_text(nccl_tests_output(trial.changed))
    return trial.options | {"link": link.replace(NCCL_TESTS, str(path))}


def judge(case: Case) -> list[Record]:
    """A record for each trial, with the unprofiled step and without: the truth, and the answer."""
    steps = _kept(case.entry(case.traced, case.waits), partial(_recorded_steps, case))
    asked = [(trial, given) for given in (True, False) for trial in case.trials]
    known = {"unprofiled_step": steps["unprofiled"]}
    found = answers(
        str(case.folder),
        [options_of(case, own) | known for own in case.trials]
        + [options_of(case, own) for own in case.trials],
    )
    before = true_step_ns(case, case.trials[0].traced)
    return [
        {
            "title": _title(trial),
            "family": trial.family,
            "change": trial.change,
            "sizes": trial in SIZE_TRIALS,
            "slowdown": case.slowdown,
            "mode": case.mode if case.slowdown > 1 else "no slowdown",
            "waits": case.waits,
            "given": given,
            "unchanged": steps["unprofiled" if given else "profiled"],
            "true_step": (after := true_step_ns(case, trial.changed)),
            "true_gain": before - after,
            "by": CURRENT,
            **answer,
        }
        for (trial, given), answer in zip(asked, found, strict=True)
    ]


def older_answers(checkout: Path, cases: Sequence[Case], processes: int) -> list[dict]:
    """The older release's answers, in the order of the records of `judge`."""
    program = (
        f"import json, sys\n{inspect.getsource(answers)}\n"
        "print(json.dumps([answers(*each) for each in json.load(sys.stdin)]))"
    )

    def entry(case: Case, trial: Trial) -> Path:
        return case.entry(str(checkout), case.folder.name, trial.options)

    def ask(share: Sequence[Case]) -> None:
        questions = [(str(case.folder), [own.options for own in case.trials]) for case in share]
        output = subprocess.check_output(
            [sys.executable, "-c", program],
            input=json.dumps(questions).encode(),
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
        )
        for case, found in zip(share, json.loads(output), strict=True):
            for trial, answer in zip(case.trials, found, strict=True):
                _keep(entry(case, trial), answer)

    missing = [case for case in cases if not all(entry(case, own).exists() for own in case.trials)]
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(ask, filter(None, (missing[at::processes] for at in range(processes)))))
    return [json.loads(entry(case, own).read_text()) for case in cases for own in case.trials * 2]


def _nothing(record: Record) -> Record:
    unmoved = {"step": record["unchanged"], "gain": 0, "low": 0, "high": 0, "bound": False}
    return record | unmoved | {"by": NOTHING, "refusal": None}


def scored(records: list[Record]) -> pl.DataFrame:
    figures = dict.fromkeys(("step", "gain", "low", "high"), pl.Float64)
    frame = pl.DataFrame(records, schema_overrides=figures, infer_schema_length=None)
    gain, true = pl.col("gain"), pl.col("true_gain")
    frame = frame.with_columns(
        step_error=pl.col("step") / pl.col("true_step") - 1,
        gain_error=gain / true - 1,
        width=pl.when(gain != 0).then((pl.col("high") - pl.col("low")) / gain.abs()),
        held=true.is_between("low", "high").fill_null(False),
        # A bound is the far end of its range, so a predicted loss bounds the loss.
        bound_held=pl.when(gain >= 0).then(true <= gain).otherwise(true >= gain),
    )
    return frame.with_columns(
        step_ok=(pl.col("step_error").abs() <= STEP_WITHIN).fill_null(False),
        gain_ok=(pl.col("gain_error").abs() <= GAIN_WITHIN).fill_null(False),
    )


def _percent(share: Any, form: str = ".0f") -> str:
    return "" if share is None else f"{100 * share:{form}} %"


def _figures(own: pl.DataFrame) -> list[str]:
    shares = (own["step_ok"], own["gain_ok"], own["step_ok"] & own["gain_ok"], own["held"])
    return [
        str(own["refusal"].count()),
        *(_percent(each.mean()) for each in shares),
        _percent(own["width"].median()),
        *(_percent(own[key].abs().median(), ".1f") for key in ("step_error", "gain_error")),
    ]


def summary(frame: pl.DataFrame, key: str | None) -> Iterator[Row]:
    """The medians leave out the current code's refusals."""
    yield (
        *((key or "").capitalize(), "By", "Count", "Refused", "Step within 3 %"),
        *("Gain within 20 %", "Both", "Range holds", "Range's width", "Step error", "Gain error"),
    )
    groups = frame.partition_by(key, as_dict=True) if key else {("All",): frame}
    for (name,), group in groups.items():
        for number, own in enumerate(group.partition_by("by")):
            yield "" if number else name, own["by"][0], own.height, *_figures(own)


def bounds(frame: pl.DataFrame) -> Iterator[Row]:
    yield "Change", "By", "Bounds", "Bound held", "Gain error"
    for (change, by), own in frame.filter("bound").group_by("change", "by", maintain_order=True):
        error = _percent(own["gain_error"].median(), "+.1f")
        yield change, by, own.height, _percent(own["bound_held"].mean()), error


def each_prediction(frame: pl.DataFrame) -> Iterator[Row]:
    yield (
        *("Trial", "Slowdown", "Waits", "Unprofiled step", "True step, ms", "True gain", "Gain"),
        *("Range", "Step error", "Gain error", "Misses"),
    )
    for own in frame.filter(by=CURRENT).sort("title", maintain_order=True).iter_rows(named=True):
        ms = {key: f"{(own[key] or 0) / 1e6:.2f}" for key in ("true_step", "true_gain", "gain")}
        checks = {"step": "step_ok", "gain": "gain_ok", "range": "held"}
        answer = ("", "", "", "", f"refused: {own['refusal']}".replace("|", "\\|"))
        if own["refusal"] is None:
            answer = (
                "≤ " * own["bound"] + ms["gain"],
                f"{own['low'] / 1e6:.2f} to {own['high'] / 1e6:.2f}",
                *(_percent(own[key], "+.1f") for key in ("step_error", "gain_error")),
                ", ".join(name for name, key in checks.items() if not own[key]),
            )
        yield (
            own["title"].replace("|", "\\|"),
            f"{own['slowdown']} {own['mode']}",
            own["waits"],
            "given" if own["given"] else "not given",
            *(ms["true_step"], ms["true_gain"], *answer),
        )


def show(heading: str, rows: Iterable[Row]) -> None:
    click.echo(f"### {heading}\n")
    for number, row in enumerate(rows):
        click.echo(f"| {' | '.join(map(str, row))} |")
        if not number:
            click.echo(f"|---|---|{'--:|' * (len(row) - 2)}")
    click.echo()


def report(frame: pl.DataFrame) -> None:
    for (sizes, given), own in frame.group_by("sizes", "given", maintain_order=True):
        title = f"{'Sizes' if sizes else 'Changes'}, unprofiled step {'not ' * (not given)}given"
        current = own.filter(by=CURRENT)
        moves = (current["true_gain"] / (current["true_gain"] + current["true_step"])).abs()
        click.echo(f"## {title}\n")
        click.echo(f"In {(moves < 0.02).sum()} of {len(moves)}, the true change is under 2 %.\n")
        show("Overall", summary(own, None))
        for key in ("change", "family", "mode", "slowdown"):
            show(f"By {key}", summary(own, key))
        if own["bound"].any():
            show("Gains that are bounds", bounds(own))


@click.command(help=__doc__)
@click.option("--work", type=click.Path(file_okay=False, path_type=Path))
@click.option("--before", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--only", default="", help="Searches 'FAMILY, SETTING: CHANGE {OPTIONS}'.")
@click.option("--slowdown", "slowdowns", type=click.Choice(SLOWDOWNS), multiple=True)
@click.option("--each", is_flag=True, help="Also prints every prediction on a line.")
@click.option("--processes", type=click.IntRange(min=1), default=2, show_default=True)
def main(
    work: Path | None,
    before: Path | None,
    seed: int,
    only: str,
    slowdowns: tuple[float, ...],
    each: bool,
    processes: int,
) -> None:
    trials = [trial for trial in (*TRIALS, *SIZE_TRIALS) if re.search(only, _title(trial))]
    if not trials:
        raise click.UsageError(f"no trial matches {only!r}.")
    if before is not None and not (before / "overlaptrace").is_dir():
        raise click.UsageError(f"{before} is no checkout of overlaptrace.")
    if work is None:
        work = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    sources = sorted(Path(simulator.__file__).parent.rglob("*.py"))
    version = _digest(*(path.read_text() for path in sources if not path.match("test_*")))
    cases = cases_of(trials, seed, work.resolve() / version)
    cases = [case for case in cases if case.slowdown in (slowdowns or SLOWDOWNS)]
    # The tables are tiny, so more threads would only take time from the other processes.
    os.environ["POLARS_MAX_THREADS"] = "1"
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        current = [record for records in pool.map(judge, cases) for record in records]
    nothing, older = [_nothing(record) for record in current], []
    if before is not None:
        found = older_answers(before.resolve(), cases, processes)
        older = [own | answer | {"by": BEFORE} for own, answer in zip(nothing, found, strict=True)]
    frame = scored([*current, *older, *nothing])
    if each:
        show("Every prediction", each_prediction(frame))
    report(frame)


if __name__ == "__main__":
    main()
