"""Predicts real reruns of the reference workloads, each from its baseline's trace alone.

A *blind* prediction uses nothing else. A *controlled* one also takes the rerun's compute durations,
which removes the machine's drift from one launch to the next.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from overlaptrace.analysis.changes.options import Options, question_from
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.program import Program
from overlaptrace.api import load_simulation


@dataclass(frozen=True)
class Rerun:
    workload: str
    name: str
    variant: str
    link: str
    change: Options


BASELINE_LINKS = {"mtp-1f1b": "30MB/s", "moe-reduce-scatter": "40MB/s"}
_MOVE = Options(move="mtp_post_process forward", after="attn backward")
_SCATTER = Options(as_reduce_scatter="all_reduce")
RERUNS = (
    Rerun("mtp-1f1b", "link 10 MB/s", "baseline", "10MB/s", Options(link="10MB/s")),
    Rerun("mtp-1f1b", "link 90 MB/s", "baseline", "90MB/s", Options(link="90MB/s")),
    Rerun("mtp-1f1b", "move", "reordered", "30MB/s", _MOVE),
    Rerun("moe-reduce-scatter", "link 20 MB/s", "baseline", "20MB/s", Options(link="20MB/s")),
    Rerun("moe-reduce-scatter", "link 120 MB/s", "baseline", "120MB/s", Options(link="120MB/s")),
    Rerun("moe-reduce-scatter", "reduce-scatter", "reduce-scatter", "40MB/s", _SCATTER),
)


def recorded(work: Path, workload: str, variant: str, link: str, repeat: int) -> Path:
    """Runs the workload, unless `work` already holds that launch."""
    folder = work / f"{workload}-{variant}-{link.removesuffix('MB/s')}-{repeat}"
    if not folder.exists():
        command = [sys.executable, "-m", "overlaptrace", "run", workload, "--variant", variant]
        options = ["--link", link, "--device", "cpu", "--repeats", "1", "--no-report"]
        subprocess.run([*command, *options, "--out", folder], check=True, capture_output=True)
    return folder / variant


@dataclass(frozen=True)
class ComputeOf:
    """A change that gives each compute task its time alone in another launch."""

    other: Program

    @property
    def arguments(self) -> list[str]:
        return []

    def apply(self, draft: Draft) -> None:
        key = ["rank", "step", "label", "name", "nth"]
        ours, theirs = (
            graph.rows.filter(kind="compute")
            .sort("start_ns")
            .with_columns(nth=pl.int_range(pl.len()).over(key[:-1]))
            for graph in (draft, self.other)
        )
        found = ours.join(theirs.select(*key, time="cost_ns"), on=key, nulls_equal=True)
        draft.set_cost(found["row"], found["time"].to_numpy())


def rerun_figures(work: Path, rerun: Rerun, repeats: int) -> Iterator[dict[str, float]]:
    """Times in nanoseconds, for each pair of launches."""
    for repeat in range(repeats):
        link = BASELINE_LINKS[rerun.workload]
        base = load_simulation(recorded(work, rerun.workload, "baseline", link, repeat))
        other = recorded(work, rerun.workload, rerun.variant, rerun.link, repeat)
        again, changes = load_simulation(other), question_from(rerun.change).changes
        drift = ComputeOf(again.base.program)
        # The reruns were profiled, so the profiler's cost goes back in.
        overhead = base.replayed.step_ns - base.base.step_ns
        unchanged, blind, controlled = (
            base.timing_after(own).step_ns + overhead
            for own in ([drift], changes, [drift, *changes])
        )
        yield {
            "before": base.measured.step_ns,
            "after": again.measured.step_ns,
            "blind": blind,
            "controlled": controlled,
            "unchanged": unchanged,
            # The baseline as it would have been measured at the rerun's speed of compute.
            "before_controlled": base.measured.step_ns + unchanged - base.replayed.step_ns,
        }
