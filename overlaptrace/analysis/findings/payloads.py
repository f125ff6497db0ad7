"""Says what each call carries, which decides whether it may be dropped, merged or moved."""

from enum import StrEnum

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.buckets import SMALLEST_BUCKET_BYTES
from overlaptrace.analysis.changes.selection import enqueued_in_ranges
from overlaptrace.analysis.findings.calls import FEWEST_CALLS, STEP
from overlaptrace.analysis.graph.building.ranges import SYNC_BATCH_NORM
from overlaptrace.analysis.graph.devices import Devices

SHARDS_DATA = pl.col("axis").is_in(["dp", "fsdp"]).fill_null(False)
HAS_16_BITS = pl.col("name").str.contains("f16|half|bfloat")
"""NCCL's kernels name the type that they sum."""
# DDP fills buckets of 25 MiB.
_USUAL_BUCKET_BYTES = 16 << 20
_MANY_CALLS = 50
_STATISTICS = "batch_norm_(collect_statistics|backward_reduce)"
_GROUP = (*STEP, "group")
_KIND, _PHASE, _BYTES = pl.col("collective"), pl.col("phase"), pl.col("bytes")


class Payload(StrEnum):
    BATCH_STATISTICS = "batch statistics"
    ACTIVATIONS = "activations"
    """Of an all-reduce in every layer."""
    SINGLE_GRADIENTS = "single gradients"
    VALUES = "values"
    """A loss, a flag or a few norms."""
    GRADIENTS = "gradients"
    WEIGHTS = "weights"


def carries(*payloads: Payload) -> pl.Expr:
    return pl.col("payload").is_in([each.value for each in payloads]).fill_null(False)


def with_payloads(calls: pl.DataFrame, devices: Devices) -> pl.DataFrame:
    """Adds `payload`, which is null where nothing shows it, and `is_between` two GEMMs."""
    is_between = pl.col("is_blocking") & pl.all_horizontal(
        pl.col("before_name", "after_name").is_not_null()
    )
    may_be_replicas = pl.col("axis").is_null() | SHARDS_DATA
    is_small, reduces = _BYTES < SMALLEST_BUCKET_BYTES, _KIND == "all_reduce"
    in_hook = devices.graph.rows["accumulates"].gather(calls["row"])
    before_update = pl.col("next_updates") & ~pl.col("last_updates")
    may_be_shards = (
        pl.col("axis").eq_missing("fsdp")
        | _PHASE.eq_missing("optimizer")
        | (_KIND == "reduce_scatter")
    )
    tests = {
        Payload.BATCH_STATISTICS: _follows_batch_norm(calls, devices) & is_small.fill_null(True),
        Payload.ACTIVATIONS: _are_activations(
            reduces & ~SHARDS_DATA & _PHASE.ne_missing("optimizer")
        ),
        Payload.SINGLE_GRADIENTS: _are_parameters(
            reduces & may_be_replicas & _PHASE.ne_missing("forward")
        ),
        Payload.VALUES: is_small
        & may_be_replicas
        & ~pl.col("between_two")
        & ~in_hook
        & (reduces | ~may_be_shards),
        # With no optimiser after it, a reduce-scatter may as well be a layer's own.
        Payload.GRADIENTS: may_be_replicas
        & _PHASE.ne_missing("forward")
        & (reduces | ((_KIND == "reduce_scatter") & (SHARDS_DATA | before_update))),
        Payload.WEIGHTS: (_KIND == "all_gather") & SHARDS_DATA,
    }
    payload = pl.coalesce(pl.when(test).then(pl.lit(each.value)) for each, test in tests.items())
    return calls.with_columns(is_between=is_between).with_columns(payload=payload)


def _are_activations(may_be: pl.Expr) -> pl.Expr:
    """Activations have one size in every layer, and gradients do not."""
    alike = may_be.sum().over(*_GROUP, "bytes")
    # What stands between a backward pass and the next forward pass is between no two layers.
    ends_a_pass = (pl.col("last_phase") == "backward") & (pl.col("next_phase") == "forward")
    between = (
        (may_be & pl.col("is_between") & ~ends_a_pass.fill_null(False)).sum().over(*_GROUP, "bytes")
    )
    is_usual = (2 * alike >= may_be.sum().over(_GROUP)) & (2 * between >= alike)
    return may_be & (pl.col("axis").eq_missing("tp") | ((alike >= FEWEST_CALLS) & is_usual))


def _are_parameters(may_be: pl.Expr) -> pl.Expr:
    """Many small all-reduces of several sizes in one step."""
    may_be &= _BYTES.is_between(1, _USUAL_BUCKET_BYTES, closed="left")
    is_series = (may_be.sum() >= _MANY_CALLS) & (_BYTES.filter(may_be).n_unique() > 2)
    return may_be & is_series.over(_GROUP)


def _follows_batch_norm(calls: pl.DataFrame, devices: Devices) -> pl.Series:
    """By the operator around the call, or else by the kernel that made its input.

    Only a copy into one tensor stands between that kernel and the call.
    """
    graph, compute = devices.graph, devices.compute
    is_kernel = np.append(graph.named(pl.col("name").str.contains(_STATISTICS)), False)
    last = compute.preceding(calls["start"].to_numpy())
    follows = is_kernel[last] | is_kernel[compute.preceding(devices.start[last])]
    return pl.Series(follows | enqueued_in_ranges(graph, list(SYNC_BATCH_NORM))[calls["row"]])
