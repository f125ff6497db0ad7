"""What a host range's name means, and which range surrounds a launch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from overlaptrace.model.spans import innermost
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.support.arrays import Ints, run_bounds
from overlaptrace.support.lookup import known_values

NAME = pl.col("name")
IS_COMM_RANGE = NAME.str.contains("^(comm|emulated):")
IS_COMPUTE_RANGE = NAME.str.starts_with("compute:")
CAPTURE_RANGE = "overlaptrace:capture"
# The range around a forward pass of SGLang, and of vLLM in its three forms.
ENGINE_STEP = (
    r"^step\[[A-Z_]*(EXTEND|PREFILL|PREBUILT|DECODE|MIXED|IDLE|VERIFY|DRAFT)"
    r"|^execute_((\d+_)?context_\d.*_generation|new_\d+_cached)_\d"
)

_NOT_A_LABEL = (
    r"^(ProfilerStep#|nccl:|gloo:|emulated:|comm:|compute:|overlaptrace:)"
    r"|^(stream:(launch|wait|sync) |python:gc|nccl[A-Z])"
    rf"|{ENGINE_STEP}"
    # The per-op ranges of emit_nvtx.
    r"|^(aten|c10d|autograd|torch::autograd)::|^record_param_comms|, (op_id|seq|sizes) = "
)


def text_field(key: str) -> pl.Expr:
    """The value of ` key=value` in a range's name."""
    return NAME.str.extract(rf" {key}=(\S+)")


def number_field(key: str) -> pl.Expr:
    return NAME.str.extract(rf" {key}=([0-9]{{1,18}})(?: |$)").cast(pl.Int64)


def user_labels(ranges: pl.DataFrame) -> pl.DataFrame:
    return ranges.filter(~pl.col("library") & ~NAME.str.contains(_NOT_A_LABEL))


def with_collective(ranges: pl.DataFrame) -> pl.DataFrame:
    """Adds the collective that a `comm:`, `nccl:` or `gloo:` range names."""
    words = ranges["name"].str.extract(r"^\w+:\s*(\S*)")
    distinct = words.unique()
    known = pl.Series([collective_of(word or "") for word in distinct], dtype=pl.String)
    named = words.replace_strict(distinct, known, return_dtype=pl.String)
    # A user's own kind of communication keeps its name.
    own = pl.when(IS_COMM_RANGE & (words != "")).then(words)
    return ranges.with_columns(collective=pl.coalesce(named, own))


def comm_ranges(ranges: pl.DataFrame) -> pl.DataFrame:
    """The `comm:*` ranges, with the fields of their names as columns."""
    marked = with_collective(ranges.filter(IS_COMM_RANGE))
    role = text_field("role")
    return marked.with_columns(
        bytes=number_field("bytes"),
        group=text_field("group"),
        group_size=number_field("group_size"),
        seq=number_field("seq"),
        peer=number_field("peer"),
        role=pl.when(role.is_in(["transfer", "wait", "fused"]))
        .then(role)
        .when(pl.col("collective") == "barrier")
        .then(pl.lit("wait")),
    )


def library_collectives(ranges: pl.DataFrame, prefix: str, size: pl.Expr) -> pl.DataFrame:
    """torch's own `nccl:*` or `gloo:*` ranges. Their size is the input's: a shard, in a gather.

    `size` is that of their group.
    """
    is_gather = pl.col("collective").is_in(["all_gather", "gather"])
    return with_collective(ranges.filter(NAME.str.starts_with(prefix))).with_columns(
        bytes=pl.when(is_gather).then(pl.col("bytes") * size).otherwise("bytes"),
        group_size=size,
        input_bytes="bytes",
    )


def surrounding(
    ranges: pl.DataFrame, threads: pl.Series, times: pl.Series, processes: pl.Series | None = None
) -> Ints:
    """For each thread and time, the row of the innermost range there, or -1."""
    if ranges.is_empty():
        return np.full(len(times), -1, np.int64)
    at, known = known_values(times)
    by = [(ranges["thread"].to_numpy(), known_values(threads)[0])]
    if processes is not None:
        by.insert(0, (ranges["process"].to_numpy(), processes.to_numpy()))
    found = innermost(ranges["start_ns"].to_numpy(), ranges["end_ns"].to_numpy(), at, by)
    return np.where(known, found, -1)


def outermost(ranges: pl.DataFrame, by: Sequence[str] = ("thread",)) -> pl.DataFrame:
    """The ranges that lie inside no other with the same keys, by those keys and start."""
    starts, ends, *keys = (ranges[name].to_numpy() for name in ("start_ns", "end_ns", *by))
    order = np.lexsort((-ends, starts, *keys[::-1]))
    is_kept = np.ones(len(order), bool)
    for first, stop in pairwise(run_bounds(*(key[order] for key in keys))):
        reach = np.maximum.accumulate(ends[order[first:stop]])
        is_kept[first + 1 : stop] = reach[1:] > reach[:-1]
    return ranges[order[is_kept]]
