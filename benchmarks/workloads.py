"""Run the reference workloads at their default sizes and print a Markdown table.

    python benchmarks/workloads.py [--workload NAME]... [--launches N] [--emulate N] [--runs DIR]

Every launch is one `overlaptrace run` command, and a workload's variants take turns so that
drift in the machine's speed falls on all alike. Run it on an otherwise idle machine.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from statistics import median
from typing import Any

import click

WORKLOADS = (
    "overlapped-linear",
    "mxfp8-linear",
    "moe-reduce-scatter",
    "layernorm-sm-margin",
    "mtp-1f1b",
)
COLUMNS = (
    "Workload",
    "Variant",
    "Overlap",
    "Exposed per step",
    "Cut in exposed",
    "Step time",
    "Cut in step",
    "Bytes per step",
    "Wall time per launch",
)


class BenchmarkError(click.ClickException):
    exit_code = 2


@dataclass(frozen=True)
class Launch:
    wall_s: float
    analysis: dict[str, Any]


def overlaptrace(*arguments: str | Path) -> str:
    command = ["overlaptrace", *map(str, arguments)]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"`{' '.join(command)}` exited {done.returncode}:\n{done.stderr}")
    return done.stdout


def variants_of(name: str) -> list[str]:
    """A workload's variants, the baseline first."""
    workload = entry_points(group="overlaptrace.workloads")[name].load()
    return sorted(workload.variants, key=lambda variant: variant != workload.baseline)


def launch(name: str, variant: str, device: str, emulate: int | None, folder: Path) -> Launch:
    """Run one launch into `folder`/`variant`, unless a finished one is there already."""
    run, timing = folder / variant, folder / f"{variant}.seconds"
    if not timing.exists():
        if run.exists():
            raise BenchmarkError(f"{run} was interrupted or is not from here; remove it and retry")
        click.echo(f"{name} {variant}: launch {folder.name}", err=True)
        options = ["--variant", variant, "--device", device, "--repeats", "1"]
        options += ["--emulate", str(emulate)] if emulate else []
        start = time.perf_counter()
        overlaptrace("run", name, *options, "--out", folder)
        timing.write_text(f"{time.perf_counter() - start:.3f}\n")
    analysis = json.loads(overlaptrace("analyze", run, "--format", "json"))
    if (analysis["source"]["device"] == "cpu") != (device == "cpu"):
        raise BenchmarkError(f"{run} did not run on {device}; choose another --runs folder")
    if (analysis["source"]["emulation"] or {}).get("world_size") != emulate:
        raise BenchmarkError(f"{run} had another --emulate; choose another --runs folder")
    return Launch(float(timing.read_text()), analysis)


def measure(
    name: str, count: int, device: str, emulate: int | None, folder: Path
) -> dict[str, list[Launch]]:
    launches: dict[str, list[Launch]] = {variant: [] for variant in variants_of(name)}
    for number in range(1, count + 1):
        for variant, done in launches.items():
            done.append(launch(name, variant, device, emulate, folder / str(number)))
    return launches


def typical(launches: list[Launch], key: str) -> float | None:
    """The median of one summary figure; unknown if any launch lacks it."""
    values = [item.analysis["summary"][key] for item in launches]
    return None if None in values else float(median(values))


def cell(value: float | None, unit: str, scale: float = 1, digits: int = 1) -> str:
    return "unknown" if value is None else f"{value / scale:.{digits}f} {unit}"


def rows(name: str, variants: dict[str, list[Launch]]) -> list[list[str]]:
    baseline = next(iter(variants.values()))

    def cut(launches: list[Launch], key: str) -> str:
        before, after = typical(baseline, key), typical(launches, key)
        share = 100 * (1 - after / before) if before and after is not None else None
        return "" if launches is baseline else cell(share, "%")

    result = []
    for variant, launches in variants.items():
        steps = [item.analysis["summary"]["step_time_ns"] / 1e6 for item in launches]
        walls = [item.wall_s for item in launches]
        result.append(
            [
                f"`{name}`",
                f"`{variant}`",
                cell(typical(launches, "overlap_pct"), "%"),
                cell(typical(launches, "step_exposed_ns"), "ms", 1e6),
                cut(launches, "step_exposed_ns"),
                f"{median(steps):.0f} ms ({min(steps):.0f} to {max(steps):.0f})",
                cut(launches, "step_time_ns"),
                cell(typical(launches, "step_comm_bytes"), "MB", 1e6, digits=2),
                f"{median(walls):.1f} s (at most {max(walls):.1f})",
            ]
        )
    return result


def conditions(name: str, variants: dict[str, list[Launch]]) -> str:
    source = next(iter(variants.values()))[0].analysis["source"]
    if emulation := source["emulation"]:
        return (
            f"- `{name}`: emulated rank {emulation['rank']} of {emulation['world_size']} on "
            f"{source['device']}, link of {' and '.join(emulation['links'])}"
        )
    text = f"- `{name}`: {source['world_size']} ranks on {source['device']}"
    if source["link"]:
        text += f", emulated link of {source['link']['bytes_per_s'] / 1e6:g} MB/s"
    return text


def report(results: dict[str, dict[str, list[Launch]]], count: int) -> str:
    table = [list(COLUMNS), ["---"] * 2 + ["--:"] * (len(COLUMNS) - 2)]
    for name, variants in results.items():
        table += rows(name, variants)
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in table),
            "",
            f"Medians of {count} {'launch' if count == 1 else 'launches'}, for one rank. "
            "Bytes are those that cross the rank's link. "
            "Wall time is the whole `overlaptrace run` command.",
            "",
            *(conditions(name, variants) for name, variants in results.items()),
        ]
    )


@click.command(help=__doc__.splitlines()[0])
@click.option(
    "--workload",
    "names",
    type=click.Choice(WORKLOADS),
    multiple=True,
    default=WORKLOADS,
    help="A workload to run; repeatable. All by default.",
)
@click.option(
    "--launches",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="Launches of each variant.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--emulate", type=int, help="Run one rank of this many, at each workload's CPU link.")
@click.option(
    "--runs",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the run folders here, and reuse the launches that it already holds.",
)
def main(
    names: tuple[str, ...], launches: int, device: str, emulate: int | None, runs: Path | None
) -> None:
    with tempfile.TemporaryDirectory(prefix="overlaptrace-workloads-") as scratch:
        root = runs or Path(scratch)
        results = {name: measure(name, launches, device, emulate, root / name) for name in names}
    click.echo(report(results, launches))


if __name__ == "__main__":
    main()
