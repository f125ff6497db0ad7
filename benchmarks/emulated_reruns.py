"""Hold `predict`, from one emulated run of an example, to an emulated rerun. Prints Markdown.

    python benchmarks/emulated_reruns.py --work FOLDER

*As printed* is what `predict` says from the first run alone, against the rerun's step without the
profiler. The other columns control the machine's drift, which is measured under the profiler, so
they are of steps with it. *By operator*, each compute operator takes its time in the rerun, as in
`predict_reruns.py`. *By one factor*, all compute and host time is scaled by how fast the rerun
multiplied matrices.
Launches are kept in `--work` for reuse.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import polars as pl
from predict_reruns import ComputeOf

from overlaptrace.analysis.changes.options import Options, question_from
from overlaptrace.analysis.graph.draft import Change, Draft
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.api import load_simulation
from overlaptrace.model.trace import IS_COMPUTE

EXAMPLES = Path(__file__).parent.parent / "examples"
ERRORS = ("As printed", "By operator", "By one factor", "If nothing changed")


@dataclass(frozen=True)
class Job:
    script: str
    ranks: int
    link: str
    flag: str = ""


@dataclass(frozen=True)
class Rerun:
    before: Job
    change: Options
    after: Job


def _reruns(script: str, ranks: int, mb_per_s: int, more_ranks: int | None) -> list[Rerun]:
    link = f"{mb_per_s}MB/s"
    job = Job(script, ranks, link)
    found = [Rerun(job, Options(link="2x"), Job(script, ranks, f"{2 * mb_per_s}MB/s"))]
    if more_ranks:
        found.append(Rerun(job, Options(world_size=more_ranks), Job(script, more_ranks, link)))
    return found


# The links are slow enough for a CPU's step to depend on them.
RERUNS = [
    *_reruns("ddp", 4, 200, 512),
    *_reruns("fsdp", 4, 200, 64),
    *_reruns("pipeline", 4, 100, None),
    Rerun(Job("mesh", 8, "h100+ib1"), Options(world_size=128), Job("mesh", 128, "h100+ib1")),
    *(
        Rerun(
            Job("fsdp", 8, link, "--no-prefetch"),
            Options(prefetch="all_gather"),
            Job("fsdp", 8, link),
        )
        for link in ("1GB/s", "200MB/s")
    ),
]


@dataclass(frozen=True)
class Drift:
    """A change that makes the whole machine slower by a factor. The link keeps its speed."""

    factor: float

    @property
    def arguments(self) -> list[str]:
        return []

    def apply(self, draft: Draft) -> None:
        draft.scale_cost(draft.where(IS_COMPUTE), self.factor)
        draft.scale_gaps(self.factor)


def recorded(work: Path, job: Job, repeat: int) -> Path:
    folder = work / f"{job.script}{job.flag}-{job.ranks}-{job.link.removesuffix('/s')}-{repeat}"
    if not folder.exists():
        options = ["--emulate", str(job.ranks), "--link", job.link, "--out", str(folder)]
        script = [sys.executable, str(EXAMPLES / f"{job.script}_train.py"), *job.flag.split()]
        command = [sys.executable, "-m", "overlaptrace", "record", *options, "--", *script]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def _gemm_ns(simulation: Simulation) -> float:
    rows = simulation.graph.rows.filter(category="gemm").drop_nulls("step")
    return float(rows.group_by("step").agg(pl.sum("cost_ns")).select(pl.median("cost_ns")).item())


def figures(work: Path, rerun: Rerun, repeat: int) -> dict[str, float]:
    """The steps in nanoseconds, and each error in per cent of the rerun's."""
    base, again = (
        load_simulation(recorded(work, job, repeat)) for job in (rerun.before, rerun.after)
    )
    changes, drift = question_from(rerun.change).changes, Drift(_gemm_ns(again) / _gemm_ns(base))
    profiled, operators = base.with_unprofiled_step(base.replayed_step_ns), ComputeOf(again.graph)

    def error(own: list[Change]) -> float:
        return 100 * abs(profiled.timing_after(own).step_ns / again.measured.step_ns - 1)

    printed_ns = base.base_step_ns - base.outcome(changes).gain_ns
    return {
        "before": base.base_step_ns,
        "after": again.base_step_ns,
        "As printed": 100 * abs(printed_ns / again.base_step_ns - 1),
        "By operator": error([*changes, operators]),
        "By one factor": error([drift, *changes]),
        "If nothing changed": error([operators]),
    }


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--repeats", default=5, show_default=True)
def main(work: Path, repeats: int) -> None:
    # A whole round at a time, so that a pair's launches are close in time.
    rounds = [[figures(work, rerun, repeat) for rerun in RERUNS] for repeat in range(repeats)]
    print(f"| Job | Change | Step, ms | {' | '.join(ERRORS)} |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for rerun, own in zip(RERUNS, zip(*rounds, strict=True), strict=True):
        before, after = (median(each[key] for each in own) / 1e6 for key in ("before", "after"))
        errors = [[each[key] for each in own] for key in ERRORS]
        job, flags = rerun.before, " ".join(question_from(rerun.change).changes[0].arguments)
        cells = [
            f"{job.script}, {job.ranks} ranks on {job.link}",
            f"`{flags}`",
            f"{before:.0f} → {after:.0f}",
            *(f"{median(each):.1f} ({max(each):.1f})" for each in errors),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
