"""What each record, wait and synchronise call of one process referred to."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.trace import conform
from overlaptrace.parsers.raw import SYNCS
from overlaptrace.support.lookup import take

_NONE = 2**32 - 1
"""CUPTI's id for no stream, and for no event."""
_HAS_STREAM, _HAS_EVENT = pl.col("stream").is_not_null(), pl.col("event").is_not_null()


def sync_rows(
    syncs: pl.DataFrame, records: pl.DataFrame, calls: pl.DataFrame, work: pl.DataFrame
) -> pl.DataFrame:
    """The export's synchronisation rows and then its event records, as the table `SYNCS`."""
    ids = pl.col("stream", "event")
    syncs = syncs.with_columns(pl.when(ids != _NONE).then(ids))
    syncs = _with_sources(syncs.with_columns(kind=_kind(calls)), records)
    device = _device(work)
    return pl.concat(
        conform(rows.with_columns(device=device), SYNCS)
        for rows in (syncs, records.with_columns(kind=pl.lit("record")))
    )


def _kind(calls: pl.DataFrame) -> pl.Expr:
    """The kind follows from what a row names, because `syncType` is wrong in some exports.

    A query of an event or a stream leaves the same row as a synchronise, though it does not block.
    Queries are not among `calls`, so such a row without its call is `other`.
    """
    has_call = pl.col("correlation").is_in(calls["correlation"].implode()).fill_null(False)
    return (
        pl.when(_HAS_STREAM & _HAS_EVENT)
        .then(pl.lit("wait"))
        .when(~_HAS_STREAM & ~_HAS_EVENT)
        .then(pl.lit("device_sync"))
        .when(~has_call)
        .then(pl.lit("other"))
        .when(_HAS_STREAM)
        .then(pl.lit("stream_sync"))
        .otherwise(pl.lit("event_sync"))
    )


def _with_sources(syncs: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """Adds the latest record of each row's event. Correlation ids rise in the order of calls."""
    if records.is_empty():
        return syncs
    keys, wanted = _event_then_call(records), _event_then_call(syncs)
    order = np.argsort(keys)
    latest = order[np.maximum(np.searchsorted(keys[order], wanted) - 1, 0)]
    found = keys[latest]
    is_source = (found < wanted) & (found >> 32 == wanted >> 32) & (wanted >> 32 != _NONE)
    sources = records.select(on_stream="stream", on_correlation="correlation")
    return syncs.with_columns(take(sources, np.where(is_source, latest, -1)))


def _event_then_call(rows: pl.DataFrame) -> NDArray[np.uint64]:
    """One key that sorts by event and then by correlation id. CUPTI gives each 32 bits."""
    event, call = (rows[name].cast(pl.UInt32, strict=False) for name in ("event", "correlation"))
    return (event.fill_null(_NONE).cast(pl.UInt64) * 2**32 + call.fill_null(0)).to_numpy()


def _device(work: pl.DataFrame) -> pl.Expr:
    """A row's device, from the work on its stream: its own `deviceId` can be 0 on any GPU."""
    if work["device"].min() == work["device"].max():
        return pl.lit(work["device"].min(), pl.Int64)
    streams = work.select("stream", "device").unique().unique("stream", keep="none")
    stream = pl.col("stream")
    return stream.replace_strict(streams["stream"], streams["device"], default=None)
