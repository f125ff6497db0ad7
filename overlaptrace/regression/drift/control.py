"""How much slower one launch's machine was than another's, by the work that both did alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import NONE
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.analysis.overlap.sampling import DEVIATION_OVER_MAD
from overlaptrace.model.results import OTHER_KERNELS
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.regression.differences.parts import kernel_times
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.support.grouping import grouped

# With fewer, one kernel that changed could not be outvoted.
FEWEST_KERNELS = 3
# The control must hold this share of the candidate's compute, to speak for the rest.
_SMALLEST_SHARE = 0.2
# From this share of the time on, all have an equal vote: the largest kernel may be what changed.
_FULL_VOTE = 0.02
# Communication slows the kernel beside it, so both sides must cover a call about as much.
_SAME_COVER = 0.2
_SAME_CALLS = 0.02
LONG_GAP_NS = 200_000
"""A longer gap may be a wait for a disk or a data loader, which a faster host does not shorten."""
_FOLLOW_THE_CLOCK = ("gemm", "attention", "convolution")

Owner = tuple[int, int]
"""A launch and a rank."""


class DriftFactor(NamedTuple):
    factor: float
    """How many times as long the same work took as in the base."""
    error: float
    """The standard deviation, as a share of that work's time, of what the factor leaves in."""
    names: int
    """How many kernels, or kinds of call, it rests on."""


@dataclass(frozen=True)
class DriftFactors:
    """Those of one side against the base. One that nothing shows is left out."""

    compute: Mapping[Owner, DriftFactor]
    host: Mapping[Owner, DriftFactor] = field(default_factory=dict)
    link: Mapping[Owner, DriftFactor] = field(default_factory=dict)
    long_gaps: Mapping[Owner, float] = field(default_factory=dict)
    """How many times as long the host's gaps of over `LONG_GAP_NS` took."""


def factor_of(ratios: Sequence[float], times: Sequence[float]) -> DriftFactor:
    """What most agree on, of each name's ratio of times. Their scatter gives its error."""
    logs, shares = np.log(ratios), np.divide(times, sum(times))
    votes = shares.clip(max=_FULL_VOTE)
    middle = _median(logs, votes)
    scatter = DEVIATION_OVER_MAD * _median(np.abs(logs - middle), votes)
    # Each name strays on its own, and so does the median of them.
    variance = shares @ shares + math.pi / 2 * (votes @ votes) / votes.sum() ** 2
    return DriftFactor(math.exp(middle), scatter * math.sqrt(variance), len(ratios))


def factor_of_kernels(
    ratios: Sequence[float], times: Sequence[float], categories: Sequence[str | None]
) -> DriftFactor:
    """As `factor_of`, but what all kinds of matrix kernel have in common is drift too.

    A GPU's clock sets their speed, and hardly that of the kernels which wait for memory.
    """
    logs, kinds = np.log(ratios), np.array(categories, object)
    clocked = np.isin(kinds, _FOLLOW_THE_CLOCK)
    if len(set(kinds[clocked])) < 2 or (~clocked).sum() < FEWEST_KERNELS:
        return factor_of(ratios, times)
    votes = np.divide(times, sum(times)).clip(max=_FULL_VOTE)
    usual, rest = (_median(logs[own], votes[own]) for own in (clocked, ~clocked))
    # A kind speaks through its most usual kernel, as another of its few may be what changed.
    of_kinds = (logs[kinds == kind] for kind in set(kinds[clocked]))
    apart = [own[np.abs(own - usual).argmin()] - rest for own in of_kinds]
    clock = np.exp(clocked * np.clip(0, min(apart), max(apart)))
    drift = factor_of((ratios / clock).tolist(), times)
    return drift._replace(factor=drift.factor * sum(times) / float((times / clock).sum()))


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    centres = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(weights.sum() / 2, centres, values[order]))


def factors_from_tables(base: SampledRun, side: SampledRun) -> DriftFactors:
    """From what a saved result has: kernels by name for the mean rank, and each rank's compute."""
    before, after = kernel_times(base), kernel_times(side)
    calls = [{each.name: each.calls for each in own.analysis.kernels} for own in (base, side)]
    same = [
        name
        for name, time in after.items()
        if name != OTHER_KERNELS
        and time
        and before.get(name)
        and math.isclose(calls[0][name], calls[1][name], rel_tol=_SAME_CALLS)
    ]
    times = [after[name] for name in same]
    usual, own = compute_times(base), compute_times(side)
    if not _is_enough(times, sum(after.values())) or not all([*usual.values(), *own.values()]):
        return DriftFactors({})
    category = {each.name: each.category for each in side.analysis.kernels}
    ratios = [after[name] / before[name] for name in same]
    drift = factor_of_kernels(ratios, times, [category[name] for name in same])
    # What the mean rank's compute did beyond the control is the change, and is no rank's drift.
    beyond = fmean(own.values()) / fmean(usual.values()) / drift.factor
    by_rank = grouped(usual, lambda key: key[1])
    means = {rank: fmean(usual[key] for key in keys) for rank, keys in by_rank.items()}
    return DriftFactors(
        {key: drift._replace(factor=own[key] / means[key[1]] / beyond) for key in own}
    )


def compute_times(side: SampledRun) -> dict[Owner, float]:
    """Compute in the typical step. Of a process with several GPUs, that of the last."""
    return {
        (each.steps.launch, key.rank): each.mean(each.steps.column(lambda step: step.compute_ns))
        for key, launches in side.ranks.items()
        for each in launches
    }


def _is_enough(times: Sequence[float], whole: float) -> bool:
    return len(times) >= FEWEST_KERNELS and sum(times) >= _SMALLEST_SHARE * whole


class Work(NamedTuple):
    """A side's `time` for each piece of `work`, by `launch` and `rank`, with its `name`."""

    compute: pl.DataFrame
    host: pl.DataFrame
    link: pl.DataFrame


def work_of(simulation: Simulation) -> Work:
    """Each call's median over the steps. Calls are alike by shape, batch and place in the step."""
    graph = simulation.graph
    rows = graph.rows.with_columns(time="cost_ns", cover=simulation.measured.covered())
    rows = rows.sort("owner", "order")
    gaps = graph.moments.filter(pl.col("before") != NONE).with_columns(
        time="gap_ns", cover=0.0, category=None
    )
    # The time of a collective that was not matched holds its wait for the other ranks.
    transfers = rows.filter(IS_COMM, pl.col("needs").is_not_null(), pl.col("bytes").is_not_null())

    # This leaves out stalls, and a server's other kinds of step.
    steps = graph.steps.filter(pl.col("weight") > 0).select("owner", "step", "batch")

    def medians(table: pl.DataFrame, name: Sequence[str], *shape: pl.Expr) -> pl.DataFrame:
        named = pl.concat_str(pl.col(name).cast(pl.String), separator=" ", ignore_nulls=True)
        table = table.filter(pl.col("time") > 0).join(
            steps, on=["owner", "step"], maintain_order="left"
        )
        work = pl.struct("name", "batch", *shape).hash()
        table = table.with_columns(name=named).with_columns(work=work)
        found = table.group_by("owner", "work").agg(
            pl.first("name", "category"), pl.median("time", "cover")
        )
        return found.hstack(graph.ranks.select("launch", "rank")[found["owner"]])

    def place(*alike: str) -> pl.Expr:
        own = pl.struct(nth=pl.int_range(pl.len()), of=pl.len())
        return own.over("owner", "step", *alike).alias("place")

    launch_shape = pl.col("grid", "block")
    return Work(
        medians(rows.filter(IS_COMPUTE), ["name"], launch_shape, place("name", "grid", "block")),
        medians(gaps, ["name", "op"], place("name", "op")),
        medians(transfers, ["collective", "group_size", "bytes"]),
    )


def factors_from_graphs(base: Work, side: Work) -> DriftFactors:
    """Each rank's GPU and host have their own drift. The ranks of a launch share that of a link."""
    wholes = side.compute.group_by("launch", "rank").agg(pl.sum("time"))
    whole = {(launch, rank): time for launch, rank, time in wholes.iter_rows()}
    compute, host = (
        _ratios(before, after, "launch", "rank")
        for before, after in ((base.compute, side.compute), (base.host, side.host))
    )
    links = {
        key: factor_of(*own[:2]) for key, own in _ratios(base.link, side.link, "launch").items()
    }
    long_gaps = (
        _paired(base.host, side.host)
        .filter(pl.col("usual") > LONG_GAP_NS)
        .group_by("launch", "rank")
        .agg(pl.sum("time") / pl.sum("usual"))
    )
    return DriftFactors(
        compute={
            key: factor_of_kernels(*compute[key])
            for key in whole
            if key in compute and _is_enough(compute[key][1], whole[key])
        },
        host={key: factor_of(*host[key][:2]) for key in whole if key in host},
        link={key: links[key[:1]] for key in whole if key[:1] in links},
        long_gaps={(launch, rank): ratio for launch, rank, ratio in long_gaps.iter_rows()},
    )


def _paired(base: pl.DataFrame, side: pl.DataFrame) -> pl.DataFrame:
    """The side's work that the base has too, with the base's time as `usual`."""
    usual = base.group_by("rank", "work").agg(usual=pl.mean("time"), was=pl.mean("cover"))
    is_alike = (pl.col("cover") - pl.col("was")).abs() <= _SAME_COVER
    return side.join(usual, on=["rank", "work"]).filter(is_alike)


def _ratios(
    base: pl.DataFrame, side: pl.DataFrame, *by: str
) -> dict[tuple[int, ...], tuple[list[float], list[float], list[str | None]]]:
    """For each name that both have: the median ratio of its calls, their time, its category."""
    names = (
        _paired(base, side)
        .group_by(*by, "name")
        .agg(
            pl.sum("time"), pl.first("category"), ratio=(pl.col("time") / pl.col("usual")).median()
        )
        .sort(*by, "name")
    )
    return {
        key: (own["ratio"].to_list(), own["time"].to_list(), own["category"].to_list())
        for key, own in names.partition_by(by, as_dict=True).items()
    }
