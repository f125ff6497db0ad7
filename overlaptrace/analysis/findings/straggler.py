"""Ranks that keep the others waiting."""

from dataclasses import replace

import polars as pl

from overlaptrace.analysis.findings.catalogue import EVIDENCE_KEPT, RULES, Lead, worth_reporting
from overlaptrace.analysis.findings.reductions import IS_REDUCTION
from overlaptrace.analysis.overlap.exposure import moment
from overlaptrace.analysis.ranks.collective_stats import Owners
from overlaptrace.model.explanation import Finding, Location
from overlaptrace.model.results import Analysis
from overlaptrace.support.text import number_ranges, percent

_ID = "collective_id"
_SHARE_OF_EXPOSED = 0.15
_SHARE_OF_EXPOSED_WITH_NO_CULPRIT = 0.4
# Some rank is always last. A straggler causes well over its share of the waiting.
_TIMES_FAIR_SHARE = 2.5
_SHARE_OF_WAITING_BETWEEN = (0.2, 0.8)
# A rank that waited this little of a call's longest wait came about as late as the last.
_AS_LATE = 0.02
_STAKE = pl.min_horizontal(pl.col("wait_ns").fill_null(0), "exposed_ns")


def straggler_findings(calls: pl.DataFrame, owners: Owners, analysis: Analysis) -> list[Finding]:
    """Takes `Matching.calls`. Sends and receives wait by design, and are left out."""
    matched = calls.filter(pl.col("wait_ns").is_not_null() & ~pl.col("between_two")).with_columns(
        stake=_STAKE,
        call_stake=_STAKE.sum().over(_ID),
        is_late=pl.col("wait_ns") <= _AS_LATE * pl.col("wait_ns").max().over(_ID),
    )
    total = int(matched["stake"].sum())
    if not total:
        return []
    late = matched.filter("is_late").with_columns(blame=pl.col("call_stake") / pl.len().over(_ID))
    blame = late.group_by("rank").agg(pl.col("blame").sum())
    culprits = blame.filter(2 * pl.col("blame") >= pl.col("blame").max())
    ranks, stake = sorted(culprits["rank"]), round(float(culprits["blame"].sum()))
    low, high = _SHARE_OF_WAITING_BETWEEN
    fair = len(ranks) / analysis.summary.ranks
    if fair > 0.5 or stake / total < min(max(_TIMES_FAIR_SHARE * fair, low), high):
        return worth_reporting(
            analysis,
            _SHARE_OF_EXPOSED_WITH_NO_CULPRIT,
            code="uneven_arrivals",
            text="ranks wait for each other, and a different one is late from call to call.",
            remedy="Balance their work: sequence lengths, expert routing, data loading, garbage "
            "collection. A faster link will not help.",
            candidate=False,
            at_stake_ns=total,
            evidence=_longest_waits(matched, owners),
        )
    theirs = late.filter(pl.col("rank").is_in(ranks))
    is_one_call = 2 * theirs["call_stake"].to_numpy().max() > stake
    who = f"rank{'s' * (len(ranks) > 1)} {number_ranges(ranks)}"
    own_calls = matched.filter(pl.col("rank").is_in(ranks)).height
    return worth_reporting(
        analysis,
        _SHARE_OF_EXPOSED,
        code="straggler",
        text=(
            f"{who} {'are stragglers' if len(ranks) > 1 else 'is a straggler'}: last into "
            f"{theirs.filter(pl.col('call_stake') > 0).height:,} of {own_calls:,} calls, causing "
            f"{percent(100 * stake / total, decimals=0)} of the exposed "
            f"waiting{', most of it in one call' if is_one_call else ''}."
        ),
        remedy=(
            f"Look at what happens on {who} just before: data loading, logging, uneven shards or "
            "a throttled GPU. A faster link will not help."
        ),
        candidate=bool(is_one_call),
        at_stake_ns=stake,
        evidence=_longest_waits(matched.join(theirs, on=_ID, how="semi"), owners),
    )


def _longest_waits(calls: pl.DataFrame, owners: Owners) -> list[Location]:
    longest = calls.sort(-pl.col("stake"), "launch", "rank", "start_ns").head(EVIDENCE_KEPT)
    columns = longest.filter(pl.col("stake") > 0).select(
        "launch", "rank", "device", "start_ns", "wait_ns", "name"
    )
    return [
        moment(owners[launch, rank, device], start, start + wait, [name])
        for launch, rank, device, start, wait, name in columns.iter_rows()
    ]


def less_waiting(leads: list[Lead], calls: pl.DataFrame) -> list[Lead]:
    """No bucket size wins back the time that a reduction spends waiting for a late rank."""
    reductions = calls.filter(IS_REDUCTION)
    exposed, waiting = reductions.select(pl.col("exposed_ns").sum(), waiting=_STAKE.sum()).row(0)
    return [
        replace(lead, at_stake_ns=lead.at_stake_ns * (exposed - waiting) // exposed)
        if RULES[lead.code].reduces_gradients and exposed
        else lead
        for lead in leads
    ]
