"""Makes the frozen recordings again: `make recordings`, or `make recordings NAMES="fsdp mesh"`.

A shared machine can slow one core by a third for seconds, which makes a real straggler. So a run
is taken again until its ranks computed equally fast; its findings have no say in that. Times stay
as they were measured. Only what names the machine, or is read by nothing, is dropped.
"""

import gzip
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import click
import polars as pl

import overlaptrace
from overlaptrace.model.trace import DURATION
from tests.conftest import ROOT
from tests.recordings.catalogue import EXAMPLES, FROZEN, STEPS, WORKLOADS, variants_of
from tests.traces import cli_process

NAMES = [*WORKLOADS, *EXAMPLES]
_TAKES = 8
# Of the step: how far the ranks' compute may lie apart, as a mean over steps.
_EVEN = 0.04
_DROPPED_METADATA = ("host_name", "traceName", "trace_id")
_DROPPED_ARGUMENTS = (
    "Concrete Inputs",
    "Ev Idx",
    "External id",
    "Input Strides",
    "Record function id",
)


def record(name, variant, out):
    """Record an example, or a workload's variant, as a user would. Returns the run folder."""
    if variant is None:
        example = EXAMPLES[name]
        words = ["record", *example.options.split(), "--out", out, "--", *example.command]
    else:
        words = ["run", WORKLOADS[name], "--variant", variant, "--device", "cpu", "--no-report"]
        words += ["--steps", str(STEPS), "--out", out]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = cli_process(*words, cwd=ROOT, env=os.environ | {"PATH": path})
    if done.returncode:
        raise click.ClickException(f"{name} could not be recorded:\n{done.stderr}")
    return out / (variant or "")


def unevenness(run):
    """The gap between the most and the least compute of any rank, as a share of the step."""
    trace = overlaptrace.load(run, settings={"cache": False})
    compute = trace.intervals.filter(kind="compute").drop_nulls("step")
    by_rank = compute.group_by("launch", "step", "rank").agg(time=DURATION.sum())
    gaps = by_rank.group_by("launch", "step").agg(pl.max("time") - pl.min("time"))
    return gaps["time"].mean() / trace.steps.select(DURATION.mean()).item()


def most_even_take(name, variant, scratch):
    takes = {}
    for number in range(_TAKES):
        run = record(name, variant, scratch / str(number))
        takes[run] = 0 if variant is None and EXAMPLES[name].is_uneven else unevenness(run)
        if takes[run] <= _EVEN:
            break
    best = min(takes, key=takes.get)
    click.echo(f"{name} {variant or ''}: best of {len(takes)}, ranks {takes[best]:.1%} apart")
    return best


def freeze(run, target):
    """Copy a run folder with its traces made small, and check that its tables are the same."""
    for trace in run.glob("launch-*/rank-*.json"):
        content = json.loads(trace.read_text())
        for key in _DROPPED_METADATA:
            content.pop(key, None)
        content["traceEvents"] = without_inner_operators(content["traceEvents"])
        for event in content["traceEvents"]:
            for key in _DROPPED_ARGUMENTS:
                event.get("args", {}).pop(key, None)
        small = target / trace.relative_to(run).with_suffix(".json.gz")
        small.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content, separators=(",", ":"))
        small.write_bytes(gzip.compress(text.encode(), mtime=0))
    shutil.copy(run / "manifest.json", target)
    whole, frozen = (overlaptrace.load(each, settings={"cache": False}) for each in (run, target))
    for table in ("intervals", "steps", "waits", "calls"):
        if not getattr(whole, table).equals(getattr(frozen, table)):
            raise click.ClickException(f"{run}: what was dropped changes the table {table}")


def without_inner_operators(events):
    """Drops each aten operator that runs inside another one. They are most of a trace."""
    operators = [event for event in events if event["name"].startswith("aten::")]
    inner, busy_until = set(), {}
    for event in sorted(operators, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] < busy_until.get(event["tid"], 0):
            inner.add(id(event))
        else:
            busy_until[event["tid"]] = event["ts"] + event["dur"]
    return [event for event in events if id(event) not in inner]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names):
    for name in names or NAMES:
        for variant in variants_of(name) if name in WORKLOADS else [None]:
            with tempfile.TemporaryDirectory() as scratch:
                frozen, target = Path(scratch, "frozen"), FROZEN / name / (variant or "")
                freeze(most_even_take(name, variant, Path(scratch)), frozen)
                shutil.rmtree(target, ignore_errors=True)
                shutil.copytree(frozen, target)


if __name__ == "__main__":
    main()
