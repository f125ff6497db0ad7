"""Why ranks are late: what they spend more time on than their peers do in the same step."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host.host_stalls import STALLS, place_of
from overlaptrace.analysis.findings.pattern import largest
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.lookup import as_text
from overlaptrace.support.text import duration, percent, shorten
from overlaptrace.tables.rows.kernel_names import short_name

# A difference explains the waiting if it is at least this share of it.
_EXPLAINS = 0.25
RANK_STEP = ("launch", "rank", "step")
_PEERS = ("launch", "step", "stage")
_OF_A_KERNEL = (*RANK_STEP, "kind", "name", "category", "grid", "start_ns", "end_ns")
_BLOCKS = pl.col("grid").cast(pl.Int64)
_NO_LINES = pl.Series("line", dtype=pl.Int64)


class Reason(NamedTuple):
    text: str
    remedy: str
    is_stall: bool = False
    """Whether the host is in a known stall, whose code is then the `remedy`."""
    lines: pl.Series = _NO_LINES
    """The idle time that it accounts for."""


def reason_for(
    context: Context,
    late: pl.DataFrame,
    steps: pl.DataFrame,
    ranks: Sequence[int],
    axis: str | None,
    waiting_ns: float,
) -> Reason | None:
    """`late` are those of the ranks' `steps` that were late. With no `ranks`, they take turns."""
    peers = steps.join(late, on=RANK_STEP, how="anti").join(late, on=_PEERS, how="semi")
    if peers.is_empty():
        return None
    rows = context.graph.rows.select(_OF_A_KERNEL).filter(IS_COMPUTE)
    kernels = _compared(rows.with_columns(time_ns=DURATION), ["name", "category"], late, peers)
    is_stall = pl.col("activity").is_in([each.value for each in STALLS])
    lines = context.idle.with_columns(stall=pl.when(is_stall).then("activity"))
    idle = _compared(lines, ["stall", "range"], late, peers)
    in_kernels, on_host = (float(each["excess"].sum()) for each in (kernels, idle))
    if max(in_kernels, on_host) <= _EXPLAINS * waiting_ns:
        return None
    if on_host >= in_kernels:
        own = lines.join(late, on=RANK_STEP, how="semi")
        return _of_the_host(context, _its(ranks), idle, own, late, peers)
    is_ring = (pl.col("collective") == "send_recv") & ~pl.col("between_two")
    in_a_ring = bool(ranks) and (axis == "cp" or not context.calls.filter(is_ring).is_empty())
    blocks = _compared(rows.with_columns(time_ns=_BLOCKS, all=0), ["all"], late, peers)
    return _of_kernels(context, _its(ranks), kernels, blocks, in_a_ring)


def reason_by_call(context: Context, calls: pl.DataFrame, waiting_ns: float) -> Reason:
    """For ranks that take turns within a step, as with experts: what ran before each call."""
    devices, calls = context.devices, calls.with_columns(step="collective_id").sort("start")
    rows = context.graph.rows.select(*_OF_A_KERNEL, "row").filter(IS_COMPUTE).drop("step")
    rows = rows.with_columns(start=devices.start[rows["row"]]).sort("start")
    following = calls.select("start", "step", call_rank="rank")
    rows = rows.join_asof(following, on="start", strategy="forward").filter(
        rank=pl.col("call_rank")
    )
    is_last = pl.col("rank") == pl.col("last_rank")
    sides = calls.filter(is_last), calls.filter(~is_last)
    kernels = _compared(rows.with_columns(time_ns=DURATION), ["name", "category"], *sides)
    kernels = kernels.with_columns(
        pl.col("own", "usual", "excess") * calls.height / context.rank_steps
    )
    if float(kernels["excess"].sum()) <= _EXPLAINS * waiting_ns:
        return Reason("The trace does not show what differs between them.", "uneven_arrivals")
    blocks = _compared(rows.with_columns(time_ns=_BLOCKS, all=0), ["all"], *sides)
    return _of_kernels(context, _its(()), kernels, blocks, in_a_ring=False)


def unexplained(ranks: Sequence[int], late: pl.DataFrame) -> Reason:
    return Reason(
        f"{_its(ranks)} kernels and host take no longer than the others', so the delay arose "
        "outside the recorded steps, as when profilers start at different times.",
        "late_ranks" if late["step"].n_unique() > 1 else "one_step",
    )


def _its(ranks: Sequence[int]) -> str:
    return "The late rank's" if not ranks else "Its" if len(ranks) == 1 else "Their"


def _compared(
    times: pl.DataFrame, keys: list[str], late: pl.DataFrame, peers: pl.DataFrame
) -> pl.DataFrame:
    """For each key, its `own` mean time in a late step, the peers' `usual`, and the `excess`."""
    own, usual = (
        as_text(
            times.lazy()
            .join(side.lazy(), on=RANK_STEP, how="semi")
            .group_by(keys)
            .agg((pl.sum("time_ns") / side.height).alias(name))
            .collect()
        )
        for name, side in (("own", late), ("usual", peers))
    )
    both = own.join(usual, on=keys, how="full", coalesce=True, nulls_equal=True)
    both = both.with_columns(pl.col("own", "usual").fill_null(0))
    return both.with_columns(excess=pl.col("own") - pl.col("usual")).sort(keys)


def _of_the_host(
    context: Context,
    its: str,
    idle: pl.DataFrame,
    lines: pl.DataFrame,
    late: pl.DataFrame,
    peers: pl.DataFrame,
) -> Reason:
    top = largest(idle, "excess")
    stalls = idle.drop_nulls("stall").group_by("stall").agg(pl.sum("own", "usual", "excess"))
    if stalls.height and (stall := largest(stalls, "excess"))["excess"] >= top["excess"]:
        code, doing = STALLS[Activity(stall["stall"])]
        where = largest(idle.filter(stall=stall["stall"]), "excess")["range"]
        return Reason(
            f"{its} device idles for {duration(stall['own'])} a step while the host {doing}, "
            f"{place_of(where)}, against {duration(stall['usual'])} on other ranks.",
            code,
            True,
            lines.filter(stall=stall["stall"])["line"],
        )
    graph = context.graph
    gaps = graph.moments.select("owner", "step", time_ns="gap_ns", all=0).filter(
        ~graph.moments["fixed"]
    )
    gaps = gaps.hstack(graph.ranks.select("launch", "rank")[gaps["owner"]])
    host = (
        _compared(gaps, ["all"], late, peers)
        .select("own", "usual", "excess")
        .sum()
        .row(0, named=True)
    )
    is_short = pl.col("activity") == Activity.LAUNCH_OVERHEAD.value
    own = lines.filter(pl.col("stall").is_null(), ~is_short, range=top["range"])
    in_pauses = float(own["time_ns"].sum()) / late.height
    is_a_pause = 2 * min(top["excess"], in_pauses) > max(
        float(idle["excess"].sum()), host["excess"]
    )
    if is_a_pause or host["excess"] <= 0:
        return Reason(
            f"{its} device idles for {duration(top['own'])} a step while the host is "
            f"{place_of(top['range'])}, against {duration(top['usual'])} on other ranks.",
            "straggler",
            lines=own["line"] if top["excess"] > top["usual"] else _NO_LINES,
        )
    return Reason(
        f"{its} host's work takes longer throughout: {duration(host['own'])} a step, against "
        f"{duration(host['usual'])} on other ranks.",
        "slow_host",
    )


def _of_kernels(
    context: Context,
    its: str,
    kernels: pl.DataFrame,
    blocks: pl.DataFrame,
    in_a_ring: bool,
) -> Reason:
    kind = pl.coalesce("category", "name")
    kinds = kernels.group_by(kind=kind).agg(
        pl.sum("own", "usual", "excess"), pl.col("name").get(pl.col("excess").arg_max())
    )
    top = largest(kinds.sort("kind"), "excess")
    own, usual = (float(kernels[key].sum()) for key in ("own", "usual"))
    rest, usual_rest = own - top["own"], usual - top["usual"]
    rest_keeps_pace = (rest - usual_rest) * top["usual"] > top["excess"] * usual_rest / 2
    if usual and (rest_keeps_pace or 2 * top["excess"] < own - usual):
        slower = (
            f"by {percent(100 * (own / usual - 1), decimals=0)} or {duration(own - usual)} a step"
        )
        all_its = f"All {its[0].lower()}{its[1:]} kernels"
        if float(blocks["excess"].sum()) > float(blocks["usual"].sum()) * (own / usual - 1) / 2:
            return Reason(f"{all_its} are larger, {slower}, as with a larger batch.", "uneven_work")
        if context.graph.on_cpu:
            return Reason(f"{all_its} are slower, {slower}, as on a slower core.", "slow_host")
        return Reason(f"{all_its} are slower, {slower}, as on a throttled GPU.", "slow_gpu")
    remedy = "uneven_work"
    if top["kind"] == "attention":
        remedy = "causal_ring" if in_a_ring else "uneven_sequences"
    elif top["kind"] == "gemm" and "ep" in context.calls["axis"]:
        remedy = "uneven_experts"
    name = shorten(short_name(top["name"]), 60)
    what = name if top["kind"] == top["name"] else f"{top['kind']} work, above all {name},"
    return Reason(
        f"{its} {what} takes {duration(top['own'])} a step, against {duration(top['usual'])} on "
        "other ranks.",
        remedy,
    )
