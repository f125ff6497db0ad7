"""Measures the link model against nccl-tests results that it was not made from.

    python benchmarks/links.py --links FOLDER

The folder holds `one_node.csv` and the logs that docs/links.md credits.
"""

import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import click
import numpy as np

from overlaptrace.links.link import Layout, Link, bus_factor
from overlaptrace.links.measured import Measured, measured_link
from overlaptrace.links.nccl_output import read_runs
from overlaptrace.links.nccl_runs import collective_of, layout_of
from overlaptrace.links.node import tables
from overlaptrace.links.presets import GPUS_PER_NODE, Preset, preset_for_gpu

Score = tuple[float, ...]

MIB = 2**20
FITTED_LOGS = ("h100_10_nodes_of_1.log", "h100_10_nodes_of_8.log", "a100_16_all_reduce.log")


@dataclass(frozen=True)
class Sweep:
    """One collective on one group, with its measured nanoseconds by size from 1 MiB up."""

    source: str
    preset: Preset
    collective: str
    ranks: int
    nodes: int
    times: dict[int, float]

    @property
    def members(self) -> range:
        step = GPUS_PER_NODE * self.nodes // self.ranks if self.nodes > 1 else 1
        return range(0, self.ranks * step, step)

    @property
    def hardware(self) -> tuple[str, bool]:
        return self.preset.gpu.replace("h200", "h100"), self.nodes > 1

    def bus_bytes(self, size: int) -> float:
        return size * bus_factor(self.collective, self.ranks)

    def is_kept(self, size: int) -> bool:
        """Whether the presets were made from this row."""
        if self.source.endswith(".log"):
            return self.source in FITTED_LOGS
        return self.ranks != 4 and self.preset.gpu != "h200" and size / MIB in tables().sizes_mib


def table_sweeps(path: Path) -> Iterator[Sweep]:
    times = defaultdict(dict)
    with path.open() as file:
        for row in csv.DictReader(file):
            if int(row["bytes"]) >= MIB:
                key = row["gpu"], row["collective"], int(row["ranks"])
                times[key][int(row["bytes"])] = float(row["time_us"]) * 1e3
    for (gpu, collective, ranks), own in times.items():
        yield Sweep(path.name, preset_for_gpu(gpu), collective, ranks, 1, own)


def log_sweeps(path: Path) -> Iterator[Sweep]:
    for run in read_runs(path):
        layout = layout_of(run)
        times = {row.size_bytes: row.time_us * 1e3 for row in run.rows if row.size_bytes >= MIB}
        collective = collective_of(run, layout.ranks, path.name)
        yield Sweep(path.name, preset_for_gpu(run.devices[0].model), collective, *layout, times)


def line_through(rows: list[tuple[Sweep, int]]) -> np.poly1d:
    """One latency and one bus bandwidth, with the least relative error on `rows`."""
    x, y = np.array([(sweep.bus_bytes(size), sweep.times[size]) for sweep, size in rows]).T
    return np.poly1d(np.polyfit(x, y, 1, w=1 / y))


def scores(link: Link, sweep: Sweep, sizes: list[int], sweeps: list[Sweep]) -> Iterator[Score]:
    """For each size: the link's error, whether its doubt covers that, and the two lines' errors."""
    alike = (other for other in sweeps if other.hardware == sweep.hardware)
    kept = [(other, size) for other in alike for size in other.times if other.is_kept(size)]
    lines = line_through(kept), line_through([(sweep, size) for size in sweep.times])
    for size in sizes:
        call, truth = (sweep.collective, size, sweep.members), sweep.times[size]
        time_ns = link.time_ns(*call)
        is_covered = abs(time_ns - truth) <= time_ns * link.doubt(*call)
        line_errors = (abs(line(sweep.bus_bytes(size)) / truth - 1) for line in lines)
        yield abs(time_ns / truth - 1), is_covered, *line_errors


def preset_scores(sweeps: list[Sweep]) -> dict[str, list[Score]]:
    found = defaultdict(list)
    for sweep in sweeps:
        sizes = list(sweep.times)
        if sweep.collective == "send_recv":
            label = f"Send and receive: {'several nodes' if sweep.nodes > 1 else 'one node'}"
        elif sweep.source in FITTED_LOGS:
            label = "Several nodes: fitted logs, not held out"
        elif sweep.nodes > 1:
            label = "Several nodes: held-out logs"
        elif sweep.source.endswith(".log"):
            label = "One node: held-out logs"
        elif sweep.ranks == 4 or sweep.preset.gpu == "h200":
            label = "One node: held-out layouts (4 GPUs, H200)"
        else:
            label = "One node: sizes between those kept"
            sizes = [size for size in sizes if not sweep.is_kept(size)]
        found[label] += scores(sweep.preset, sweep, sizes, sweeps)
    return dict(sorted(found.items(), key=lambda item: (item[0].startswith("Send"), item[0])))


def file_scores(links: list[Measured], sweeps: list[Sweep]) -> dict[str, list[Score]]:
    """Asks each log for what was taken out of it, and for the other logs of its cluster."""
    found = defaultdict(list)
    sweeps = [sweep for sweep in sweeps if sweep.collective != "send_recv"]

    def ask(label: str, link: Measured, sweep: Sweep, sizes: list[int], **changes: object) -> None:
        link = replace(link, gpus_per_node=GPUS_PER_NODE, _curves={}, **changes)
        found[label] += scores(link, sweep, sizes, sweeps)

    for link in links:
        for sweep in (sweep for sweep in sweeps if sweep.source == link.name):
            key, sizes = (sweep.collective, Layout(sweep.ranks, sweep.nodes)), list(sweep.times)
            thinned = {
                size: ns for size, ns in link.tables[key].items() if size not in sizes[1:-1:2]
            }
            ask("A file: sizes taken out", link, sweep, sizes[1:-1:2], tables={key: thinned})
            if sweep.collective != "all_reduce":
                only = {key: own for key, own in link.tables.items() if key[0] == "all_reduce"}
                ask("A file: other collectives from all-reduce", link, sweep, sizes, tables=only)
    for link, other in permutations(links, 2):
        for sweep in (sweep for sweep in sweeps if sweep.source == other.name):
            crosses = any(layout.nodes > 1 for _, layout in link.tables)
            if link.shape.gpu == other.shape.gpu and crosses == (sweep.nodes > 1):
                ask("A file: other layouts", link, sweep, list(sweep.times))
    return found


@click.command()
@click.option("--links", "folder", required=True, type=click.Path(exists=True, path_type=Path))
def main(folder: Path) -> None:
    logs = sorted(folder.glob("*.log"))
    sweeps = [*table_sweeps(folder / "one_node.csv"), *(s for log in logs for s in log_sweeps(log))]
    links = [measured_link(log.name, log) for log in logs]
    print("| Error, % | Rows | Median | 90th | Worst | Within doubt | One line | Own line |")
    print("|---|" + "--:|" * 7)
    for label, rows in (preset_scores(sweeps) | file_scores(links, sweeps)).items():
        errors, covered, *lines = np.array(rows).T * 100
        ours = " | ".join(f"{value:.1f}" for value in np.percentile(errors, [50, 90, 100]))
        theirs = " | ".join(f"{np.median(line):.1f} / {line.max():.0f}" for line in lines)
        print(f"| {label} | {len(rows)} | {ours} | {covered.mean():.0f} | {theirs} |")
    print(
        "\nA line is one latency and one bandwidth; its errors are the median and the worst.\n"
        "One line: fitted to the presets' own rows, for each GPU, in a node and across nodes.\n"
        "Own line: fitted to the very sweep that it is tested on, so nothing is held out.\n"
        "Send and receive across nodes was fitted to one of its three logs."
    )


if __name__ == "__main__":
    main()
