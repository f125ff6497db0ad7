"""Time whole commands on large inputs, beside the peers, and print a Markdown table.

    python benchmarks/speed.py --trace FILE --sqlite FILE --ranks FOLDER [--peers ENV] [CASE]...

Inputs are made by tiling the given small ones, and the results of `analyze` are checked against
the small input's. ENV is a virtual environment with `benchmarks/peers.txt` installed.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import click
import tiling
from processes import Measurement, measure

import overlaptrace

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False).iloc[0, 1])
"""
# Time spent downloading DuckDB's SQLite extension, or failing to, is not the peer's own.
NSYS_AI = """
import sys, duckdb
connect = duckdb.connect
def offline(*args, config=None, **options):
    config = {**(config or {}), "autoinstall_known_extensions": False}
    return connect(*args, config=config, **options)
duckdb.connect = offline
from nsys_ai.__main__ import main
sys.exit(main())
"""
OWN_SOURCE = Path(overlaptrace.__file__).parents[1]
COMMANDS = ("analyze", "explain", "predict", "report")
TILES = 10
KERNELS = 1_000_000
Row = tuple[str, float, int | None, str]


@dataclass
class Bench:
    trace: Path
    sqlite: Path
    ranks: Path
    peers: Path | None
    against: Path | None
    work: Path
    repeats: int
    rank_counts: tuple[int, ...]
    collective_count: int

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.work / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_name(f".{path.name}")
            make(unfinished)
            unfinished.rename(path)
        for file in path.iterdir() if path.is_dir() else [path]:  # Into the page cache.
            with file.open("rb") as content, Path(os.devnull).open("wb") as nowhere:
                shutil.copyfileobj(content, nowhere)
        return path

    def tiled(self, times: int) -> Path:
        return self.made(
            f"x{times}/trace.json", lambda to: tiling.tile_kineto(self.trace, to, times)
        )

    def run(
        self, *arguments: str | Path, memory: bool, cached: bool = False, source: Path = OWN_SOURCE
    ) -> Measurement:
        cache = self.work / "cache"
        if not cached:
            shutil.rmtree(cache, ignore_errors=True)
        environment = {
            "OVERLAPTRACE_CACHE_DIR": str(cache),
            "PYTHONPATH": str(source.absolute()),
            # An installed package has its bytecode, which a checkout may be kept from writing.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(self.work / "bytecode"),
        }
        command = [sys.executable, "-P", "-m", "overlaptrace", *arguments]
        return measure(command, environment, memory=memory)

    def ours(
        self, *arguments: str | Path, repeats: int | None = None, cached: bool = False
    ) -> Measurement:
        """The median time. One more run, before those, gives the memory.

        With no repeats, which suits a long command, that run gives the time too.
        """
        first = self.run(*arguments, memory=True)
        count = self.repeats if repeats is None else repeats
        runs = [self.run(*arguments, memory=False, cached=cached) for _ in range(count)]
        return replace(first, seconds=median(run.seconds for run in runs or [first]))

    def command(self, name: str, path: Path, *more: str, repeats: int | None = None) -> Measurement:
        own: dict[str, list[str | Path]] = {
            "predict": ["--link", "2x"],
            "report": ["-o", self.work / "report.html"],
        }
        return self.ours(name, path, *own.get(name, []), *more, repeats=repeats)

    def many_ranks(self, count: int) -> Path:
        return self.made(f"ranks{count}", partial(tiling.repeat_ranks, self.ranks, ranks=count))

    def analyzed(self, path: Path, small: Path, times: int, **options: int) -> Measurement:
        result = self.ours("analyze", path, "--format", "json", **options)
        found, expected = json.loads(result.output)["summary"], overlaptrace.analyze(small).summary
        for key in ("comm_ns", "compute_ns", "hidden_ns"):
            if found[key] != times * getattr(expected, key):
                raise click.ClickException(f"{path}: {key} is {found[key]}, which is wrong")
        return result

    def peer(self, script: str, *arguments: str | Path) -> Measurement | None:
        if self.peers is None:
            return None
        return measure([self.peers / "bin/python", "-c", script, *arguments], {}, memory=False)

    @cached_property
    def plain(self) -> Measurement:
        return self.analyzed(self.tiled(TILES), self.trace, TILES)

    @cached_property
    def usual(self) -> dict[str, Measurement]:
        others = {name: self.command(name, self.tiled(TILES)) for name in COMMANDS[1:]}
        return {"analyze": self.plain, **others}

    def against_plain(self, name: str, result: Measurement) -> Row:
        note = f"{result.seconds / self.plain.seconds:.1f} × the time of `analyze`"
        return name, result.seconds, result.peak_bytes, note


def kineto(bench: Bench) -> Iterator[Row]:
    """The two tools take turns, since the machine's speed drifts. Ratios are those of each turn."""
    path = bench.tiled(TILES)
    inputs = {
        f"{path.stat().st_size / 1e6:.0f} MB": path,
        "gzipped": bench.made("trace.json.gz", lambda to: tiling.compress(path, to)),
        "one event in 10,000 damaged": bench.made(
            "damaged.json", lambda to: tiling.tile_kineto(bench.trace, to, TILES, 10_000)
        ),
    }
    ours, theirs = [], []
    for _ in range(bench.repeats):
        ours.append(
            [bench.analyzed(each, bench.trace, TILES, repeats=1) for each in inputs.values()]
        )
        if "repaired" not in ours[-1][-1].errors:
            raise click.ClickException("no repair of the damaged trace was reported")
        if hta := bench.peer(HTA, path.parent):
            theirs.append(hta)
    if theirs:
        overlap = f"overlap {theirs[0].output.split()[-1]} %"
        yield "HTA", median(run.seconds for run in theirs), theirs[0].peak_bytes, overlap
    for name, runs in zip(inputs, zip(*ours, strict=True), strict=True):
        note = ""
        if theirs:
            speeds = [hta.seconds / run.seconds for hta, run in zip(theirs, runs, strict=True)]
            note = (
                f"{median(speeds):.1f} × HTA's speed ({min(speeds):.1f} to {max(speeds):.1f}), "
                f"{100 * runs[0].peak_bytes / theirs[0].peak_bytes:.0f} % of its memory"
            )
        yield f"`analyze`, {name}", median(run.seconds for run in runs), runs[0].peak_bytes, note


def commands(bench: Bench) -> Iterator[Row]:
    path = bench.tiled(TILES)
    for name in COMMANDS[1:]:
        yield bench.against_plain(f"`{name}`", bench.usual[name])
    small = bench.ours("analyze", min(bench.ranks.iterdir()))
    again = bench.ours("analyze", path, cached=True)
    yield "`analyze`, one small trace", small.seconds, small.peak_bytes, ""
    note = f"{again.seconds - small.seconds:+.2f} s on the small trace"
    yield "`analyze` of the large file again, from the cache", again.seconds, None, note
    yield "`--help`", bench.ours("--help").seconds, None, ""


def huge(bench: Bench) -> Iterator[Row]:
    path = bench.tiled(10 * TILES)
    for name, usual in bench.usual.items():
        if name == "analyze":
            result = bench.analyzed(path, bench.trace, 10 * TILES, repeats=0)
        else:
            result = bench.command(name, path, repeats=0)
        work = f"`{name}`, {path.stat().st_size / 1e9:.1f} GB"
        note = f"{result.seconds / usual.seconds:.1f} × its time on a tenth of that"
        yield work, result.seconds, result.peak_bytes, note


def collectives(bench: Bench) -> Iterator[Row]:
    count = bench.collective_count
    path = bench.made(f"collectives{count}", partial(tiling.many_collectives, collectives=count))
    first = bench.command("analyze", path, "--format", "json", repeats=0)
    if json.loads(first.output)["summary"]["comm_ns"] != count * tiling.COLLECTIVE_NS:
        raise click.ClickException(f"{path}: comm_ns is wrong")
    yield f"`analyze`, {count:,} collectives", first.seconds, first.peak_bytes, ""
    for name in ("explain", "predict"):
        result = bench.command(name, path, repeats=0)
        note = f"{result.seconds / first.seconds:.1f} × the time of `analyze`"
        yield f"`{name}`, {count:,} collectives", result.seconds, result.peak_bytes, note


def nsight(bench: Bench) -> Iterator[Row]:
    """The two tools take turns, since the ratio is close enough to its target for drift to show."""
    path = bench.made("nsight.sqlite", lambda to: tiling.tile_sqlite(bench.sqlite, to, KERNELS))
    tiles = tiling.tiles_for(bench.sqlite, KERNELS)
    ours, theirs = [], []
    for _ in range(bench.repeats):
        ours.append(bench.analyzed(path, bench.sqlite, tiles, repeats=1))
        gpus = sorted({entry["device"] for entry in json.loads(ours[-1].output)["ranks"]})
        theirs.append(first_use_of_nsys_ai(bench, path, gpus))
    seconds, note = median(run.seconds for run in ours), ""
    if runs := theirs[0]:
        peer_seconds = median(sum(run.seconds for run in turn) for turn in theirs)
        first_seconds = median(turn[0].seconds for turn in theirs)
        without = "without" if "falling back" in runs[0].errors else "with"
        how = (
            f"one command for each of {len(runs)} GPUs (the first: {first_seconds:.2f} s), "
            f"{without} its DuckDB extension"
        )
        peak = max(run.peak_bytes for run in runs)
        yield "nsys-ai on a million kernels", peer_seconds, peak, how
        note = f"{peer_seconds / seconds:.1f} × nsys-ai's speed"
    yield "`analyze`, Nsight export of a million kernels", seconds, ours[0].peak_bytes, note


def first_use_of_nsys_ai(bench: Bench, path: Path, gpus: list[int]) -> list[Measurement]:
    if bench.peers is None:
        return []
    with tempfile.TemporaryDirectory(dir=bench.work) as folder:  # It writes beside its input.
        copy = shutil.copy(path, folder)
        return [
            run
            for gpu in gpus
            if (run := bench.peer(NSYS_AI, "overlap", copy, f"--gpu={gpu}", "--trim", "0", "1e9"))
        ]


def ranks(bench: Bench) -> Iterator[Row]:
    originals = len(list(bench.ranks.iterdir()))
    for count in bench.rank_counts:
        result = bench.analyzed(bench.many_ranks(count), bench.ranks, count // originals, repeats=0)
        yield for_each_rank("`analyze`", count, result)


def graphs(bench: Bench) -> Iterator[Row]:
    for name, count in product(("explain", "predict"), bench.rank_counts):
        result = bench.command(name, bench.many_ranks(count), repeats=0)
        yield for_each_rank(f"`{name}`", count, result)


def dask(bench: Bench) -> Iterator[Row]:
    """The workers are not the command's children, so the memory is that of its own process."""
    from distributed import LocalCluster

    cache = str(bench.work / "cache")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(env={"OVERLAPTRACE_CACHE_DIR": cache}, **options) as cluster:  # type: ignore[no-untyped-call, arg-type]
        for name, count in product(("analyze", "explain", "predict"), bench.rank_counts):
            where = "--scheduler", cluster.scheduler_address
            result = bench.command(name, bench.many_ranks(count), *where, repeats=0)
            yield for_each_rank(f"`{name}` on Dask", count, result)


def for_each_rank(name: str, count: int, result: Measurement) -> Row:
    own = f"{result.own_bytes / 1e6:,.0f} MB in the command's own process"
    note = f"{1000 * result.seconds / count:.1f} ms a rank, {own}"
    return f"{name}, {count:,} ranks", result.seconds, result.peak_bytes, note


def earlier(bench: Bench) -> Iterator[Row]:
    """Commands beside those of an earlier commit. They take turns, each with an empty cache."""
    if bench.against is None:
        return
    export = partial(tiling.tile_sqlite, bench.sqlite, kernels=KERNELS)
    work = [
        ("analyze", "torch.profiler trace", bench.tiled(TILES)),
        ("analyze", "Nsight export", bench.made("nsight.sqlite", export)),
    ]
    for name, count in product(("analyze", "explain"), bench.rank_counts):
        work.append((name, f"{count:,} ranks", bench.many_ranks(count)))
    sources = OWN_SOURCE, bench.against
    for source in sources:  # Compiles the bytecode.
        bench.run("explain", bench.ranks, memory=False, source=source)
    for name, what, path in work:
        turns = [
            [bench.run(name, path, "--format", "json", memory=not turn, source=s) for s in sources]
            for turn in range(1 + bench.repeats)
        ]
        ours, theirs = (median(turn[side].seconds for turn in turns[1:]) for side in (0, 1))
        peak, their_peak = (each.peak_bytes for each in turns[0])
        note = (
            f"{ours / theirs:.2f} × the earlier commit's {theirs:.1f} s, "
            f"{peak / their_peak:.2f} × its memory"
        )
        yield f"`{name}`, {what}", ours, peak, note


CASES = {
    case.__name__: case
    for case in (kineto, commands, huge, nsight, collectives, ranks, graphs, dask, earlier)
}
EXISTING = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--trace", required=True, type=EXISTING, help="A torch.profiler trace.")
@click.option("--sqlite", required=True, type=EXISTING, help="An Nsight Systems export.")
@click.option("--ranks", required=True, type=EXISTING, help="A folder with every rank of a job.")
@click.option("--peers", type=EXISTING, help="The peers' virtual environment.")
@click.option("--against", type=EXISTING, help="A checkout of an earlier commit, to compare with.")
@click.option("--work", type=click.Path(path_type=Path), help="Keep the large inputs here.")
@click.option("--repeats", default=5, show_default=True)
@click.option("--rank-count", "rank_counts", multiple=True, default=(256, 1024), show_default=True)
@click.option("--collective-count", default=1_000_000, show_default=True)
def main(cases: tuple[str, ...], work: Path | None, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(work=work or Path(scratch), **options)
        click.echo("| Work | Time | Peak memory | |\n| --- | --: | --: | --- |")
        for case in cases or CASES:
            for name, seconds, peak, note in CASES[case](bench):
                memory = "" if peak is None else f"{peak / 1e6:,.0f} MB"
                click.echo(f"| {name} | {seconds:.2f} s | {memory} | {note} |")


if __name__ == "__main__":
    main()
