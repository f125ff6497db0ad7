"""The links of an emulated run, which are known and need not be fitted to its times."""

import re
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from overlaptrace.analysis.costs.transfers import LATENCY, SIZE_UNKNOWN, USUAL, on_link
from overlaptrace.links.forms import named_link
from overlaptrace.links.link import Link
from overlaptrace.model.results import Source
from overlaptrace.support.errors import InputError


def with_known_latencies(rows: pl.DataFrame, fitted: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Corrects `transfers_of`: all of a call but its bytes' time on the link is latency."""
    transfers = fitted.join(rows.drop("stride"), on="at")
    parts = [fitted.clear()]
    for own, link in _by_link(transfers, source):
        if link is not None:
            known = on_link(own, link)
            latency = (USUAL - known["time"] + known["latency"]).clip(0)
            own = own.with_columns(latency_ns=latency, is_assumed=False)
        parts.append(own.select(fitted.columns))
    return pl.concat(parts, how="vertical_relaxed").sort("at")


def resized_on_its_link(own: pl.DataFrame, sizes: pl.Series, source: Source) -> pl.DataFrame | None:
    """As `resized`. None if the links are not known, or do not reach that many ranks."""
    parts = []
    for calls, link in _by_link(own.with_columns(new_size=sizes), source):
        if link is None:
            return None
        try:
            new = on_link(calls.with_columns(group_size="new_size"), link)
        except InputError:
            return None
        old = on_link(calls, link)
        time = (USUAL + new["time"] - old["time"]).clip(0) * (calls["new_size"] > 1)
        latency = (LATENCY + new["latency"] - old["latency"]).clip(0, time)
        doubt = new["time"] * new["doubt"]
        parts.append(
            calls.with_columns(
                time=time,
                least=(time - doubt).clip(0),
                most=time + doubt,
                latency=latency,
                enters=False,
                leaves=False,
            )
        )
    return pl.concat(parts).sort("at") if parts else None


def _by_link(transfers: pl.DataFrame, source: Source) -> Iterator[tuple[pl.DataFrame, Link | None]]:
    """Each group's calls with its link, or with None if that may be a file, which is not kept.

    Of several links it is the one that its times fit, since a group's axis in the job, where it
    was known by name alone, need not be that in the trace.
    """
    if source.emulation is None:
        return
    links = [named_link(re.sub(r"^\w+=", "", text)) for text in source.emulation.links]
    for own in transfers.partition_by("group", "between_two"):
        misfits: dict[Link, float] = {}
        for link in filter(None, links if all(links) else ()):
            with suppress(InputError):  # One node's link, and a group that spans several.
                misfits[link] = float((own["usual_ns"] - on_link(own, link)["time"]).abs().sum())
        is_known = not own.select(SIZE_UNKNOWN.any()).item()
        yield own, min(misfits, key=misfits.__getitem__) if misfits and is_known else None
