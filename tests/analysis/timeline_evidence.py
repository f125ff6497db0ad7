"""What a finding claims, looked up in a trace's tables with plain loops and no graph."""

from collections import Counter
from itertools import pairwise

from overlaptrace.model.trace import split_ranks


def _rows(rank, kind):
    rows = rank.intervals.filter(kind=kind).drop_nulls("step").sort("start_ns")
    return rows.rows(named=True)


def _span(rank):
    rows = rank.intervals.drop_nulls("step")
    return rows["end_ns"].max() - rows["start_ns"].min()


def _gaps(rank):
    """The start and end of each time with no compute, and the kernel that ended it."""
    first, *rest = _rows(rank, "compute")
    busy_until = first["end_ns"]
    for row in rest:
        if row["start_ns"] > busy_until:
            yield busy_until, row["start_ns"], row
        busy_until = max(busy_until, row["end_ns"])


def host_bound(trace, finding):
    """On most ranks, the next kernel is not yet launched for a twentieth of the time or more."""
    shares = [
        sum(max(0, min(row["launch_ns"] or 0, end) - start) for start, end, row in _gaps(rank))
        / _span(rank)
        for rank in split_ranks(trace)
    ]
    return sorted(shares)[len(shares) // 2] > 0.05 or max(shares) > 0.15


def straggler(trace, finding):
    """The rank that comes last waits least, so it spends least time in collectives."""
    times = Counter()
    for rank in split_ranks(trace):
        for row in _rows(rank, "comm"):
            times[row["rank"]] += row["end_ns"] - row["start_ns"]
    return finding.ranks == [min(times, key=times.get)]


def slow_data_loading(trace, finding):
    """On most ranks the loader takes a twentieth of the step."""
    shares = []
    for rank in split_ranks(trace):
        ranges = rank.ranges.rows(named=True)
        loading = sum(r["end_ns"] - r["start_ns"] for r in ranges if "DataLoader" in r["name"])
        shares.append(loading / _span(rank))
    return sorted(shares)[len(shares) // 2] > 0.05


def host_sync(trace, finding):
    """The place that it points to has a synchronising call, with launches of its step after it."""
    place = finding.evidence[0]
    (rank,) = (each for each in split_ranks(trace) if each.steps["rank"][0] == place.rank)
    syncs = [call for call in rank.calls.rows(named=True) if call["kind"].endswith("_sync")]
    last_launch = max(row["launch_ns"] or 0 for row in _rows(rank, "compute"))
    return any(place.start_ns <= call["end_ns"] <= place.end_ns < last_launch for call in syncs)


def late_gradient_all_reduce(trace, finding):
    """In every step an all-reduce runs on for over a millisecond after the last matrix product."""
    (rank,) = split_ranks(trace)
    ends = {"comm": Counter(), "compute": Counter()}
    for kind, own in ends.items():
        for row in _rows(rank, kind):
            if row["collective"] == "all_reduce" or row["category"] in ("gemm", "convolution"):
                own[row["step"]] = max(own[row["step"]], row["end_ns"])
    return all(end - ends["compute"][step] > 1e6 for step, end in ends["comm"].items())


def kernel_gaps(trace, finding):
    """Gaps of under 16 µs between kernels add up to at least what it says can be won."""
    (rank,) = split_ranks(trace)
    pauses = (b["start_ns"] - a["end_ns"] for a, b in pairwise(_rows(rank, "compute")))
    return sum(pause for pause in pauses if 0 < pause < 16_000) >= finding.at_stake_ns
