"""Whether the candidate makes its calls in the order of the base. It may leave some out."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from overlaptrace.analysis.overlap.operations import calls_in
from overlaptrace.model.comparison import Check
from overlaptrace.regression.statistics.samples import RankKey, SampledRun


class _Mismatch(NamedTuple):
    rank: RankKey
    calls: Sequence[str]
    nearest: Sequence[str]
    """The base's order that begins most like it."""


def order_check(base: SampledRun, candidate: SampledRun) -> Check:
    """Its figure is the number of ranks that have another order."""
    check = Check(name="budget", title="Budget: order", metric="order", outcome="skipped")
    if not (_has_orders(base) and _has_orders(candidate)):
        return replace(check, candidate=0 if _has_orders(candidate) else None)
    ranks = len({each.rank for each in _mismatches(base, candidate)})
    return replace(
        check, outcome="regression" if ranks else "pass", base=0, candidate=ranks, budget=0
    )


def order_text(base: SampledRun, candidate: SampledRun) -> str:
    """The first call that differs, for sides whose `order_check` has failed."""
    rank, calls, nearest = next(_mismatches(base, candidate))
    at = _common_start(calls, nearest)
    instead = f"{nearest[at]} there" if at < len(nearest) else f"only {len(nearest):,}"
    return f"On {rank}, call {at + 1:,} of a step is {calls[at]}, and {base.name} has {instead}"


def _has_orders(side: SampledRun) -> bool:
    return all(entry.call_orders is not None for own in side.entries.values() for entry in own)


def _orders(side: SampledRun, rank: RankKey) -> list[list[str]]:
    texts = (text for entry in side.entries[rank] for text in entry.call_orders or ())
    return list(map(calls_in, dict.fromkeys(texts)))


def _mismatches(base: SampledRun, candidate: SampledRun) -> Iterator[_Mismatch]:
    for rank in candidate.entries:
        # Under `--allow ranks`, a rank that the base lacks may be like any that it has.
        peers = [rank] if rank in base.entries else base.entries
        known = [order for peer in peers for order in _orders(base, peer)] or [[]]
        for calls in _orders(candidate, rank):
            if not any(_is_subsequence(calls, order) for order in known):
                yield _Mismatch(rank, calls, max(known, key=partial(_common_start, calls)))


def _is_subsequence(part: Sequence[str], whole: Sequence[str]) -> bool:
    rest = iter(whole)
    return all(call in rest for call in part)


def _common_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
