"""What a finding claims, looked up in a trace's tables with plain loops and no graph."""

from collections import Counter
from itertools import pairwise

from overlaptrace.model.trace import split_ranks

_PAUSE_NS = 16_000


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


def _times(rows):
    """The union of some rows' times, as pairs of start and end in order."""
    merged = []
    for start, end in sorted((row["start_ns"], row["end_ns"]) for row in rows):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def _length(rows):
    return sum(end - start for start, end in _times(rows))


def _steps(rank):
    return rank.intervals["step"].drop_nulls().n_unique()


def busy_per_step(rank):
    return _length(rank.intervals.drop_nulls("step").rows(named=True)) / _steps(rank)


def compute_under_a_blocked_host(rank):
    """For each step: how long kernels compute while the host is in a synchronisation or a copy."""
    calls = rank.calls.drop_nulls("name").rows(named=True)
    syncs = [call for call in calls if call["kind"].endswith("_sync") or "Memcpy" in call["name"]]
    compute = _rows(rank, "compute")
    return (_length(syncs) + _length(compute) - _length(syncs + compute)) / _steps(rank)


def stalls_under_communication(rank):
    """For each step: how long a transfer runs in those gaps of compute that are no mere pause."""
    stalls = [{"start_ns": a, "end_ns": b} for a, b, _ in _gaps(rank) if b - a > _PAUSE_NS]
    transfers = _rows(rank, "comm")
    return (_length(stalls) + _length(transfers) - _length(stalls + transfers)) / _steps(rank)


def starved_shares(trace):
    """For each rank, the share of its time in which the next kernel had not been launched."""
    return [
        sum(max(0, min(row["launch_ns"] or 0, end) - start) for start, end, row in _gaps(rank))
        / _span(rank)
        for rank in split_ranks(trace)
    ]


def host_bound(trace, finding):
    """Some rank's GPU waits for launches for as long as it says can be won."""
    ranks = zip(split_ranks(trace), starved_shares(trace), strict=True)
    starved = max(share * _span(rank) / _steps(rank) for rank, share in ranks)
    return starved > finding.predicted_gain_ns


def _rank_of(trace, place):
    return next(each for each in split_ranks(trace) if each.steps["rank"][0] == place.rank)


def host_stall(trace, finding):
    """Where it points, the host launches nothing for half a millisecond, and the GPU runs dry."""
    place = finding.evidence[0]
    rank, inside = _rank_of(trace, place), {"start_ns": place.start_ns, "end_ns": place.end_ns}
    launches = rank.calls.filter(kind="launch")["start_ns"]
    rows = rank.intervals.rows(named=True)
    # The launch that ends the pause begins inside it.
    return (
        sum(place.start_ns < time < place.end_ns for time in launches) <= 1
        and _length([*rows, inside]) - _length(rows) > 500_000
    )


def exposed_collective(trace, finding):
    """Compute stands still under transfers for as long as it says."""
    stalls = max(map(stalls_under_communication, split_ranks(trace)))
    return stalls >= max(finding.at_stake_per_step_ns, finding.predicted_gain_ns)


def times_in_collectives(trace):
    times = Counter()
    for rank in split_ranks(trace):
        for row in _rows(rank, "comm"):
            times[row["rank"]] += row["end_ns"] - row["start_ns"]
    return times


def straggler(trace, finding):
    """The ranks that come last wait least, so they spend least time in collectives."""
    times = times_in_collectives(trace)
    return finding.ranks == sorted(sorted(times, key=times.get)[: len(finding.ranks)])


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
    rank = _rank_of(trace, place)
    calls = rank.calls.drop_nulls("name").rows(named=True)
    syncs = [call for call in calls if call["kind"].endswith("_sync") or "Memcpy" in call["name"]]
    last_launch = max(row["launch_ns"] or 0 for row in _rows(rank, "compute"))
    return any(place.start_ns <= call["end_ns"] <= place.end_ns < last_launch for call in syncs)


def link_bound(trace, finding):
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
    return sum(pause for pause in pauses if 0 < pause < _PAUSE_NS) >= finding.predicted_gain_ns
