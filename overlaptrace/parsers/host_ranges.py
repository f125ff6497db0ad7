"""What a host range's name means, and which range surrounds a launch."""

import numpy as np
import polars as pl

from overlaptrace.model.spans import Ints, innermost
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.support.lookup import known_values

NAME = pl.col("name")
IS_COMM_RANGE = NAME.str.starts_with("comm:")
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
    known = {word: collective_of(word or "") for word in words.unique()}
    named = pl.Series([known[word] for word in words], dtype=pl.String)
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


def library_collectives(ranges: pl.DataFrame, prefix: str, group_size: int | None) -> pl.DataFrame:
    """torch's own `nccl:*` or `gloo:*` ranges. Their size is the input's: a shard, in a gather."""
    size = pl.lit(group_size, pl.Int64)
    is_gather = pl.col("collective").is_in(["all_gather", "gather"])
    return with_collective(ranges.filter(NAME.str.starts_with(prefix))).with_columns(
        bytes=pl.when(is_gather).then(pl.col("bytes") * size).otherwise("bytes"),
        group_size=size,
        input_bytes="bytes",
    )


def surrounding(ranges: pl.DataFrame, threads: pl.Series, times: pl.Series) -> Ints:
    """For each thread and time, the row of the innermost range there, or -1."""
    found = np.full(len(times), -1, np.int64)
    if ranges.is_empty() or times.is_empty():
        return found
    starts, ends = ranges["start_ns"].to_numpy(), ranges["end_ns"].to_numpy()
    range_threads = ranges["thread"].to_numpy()
    (at, known), (on, _) = known_values(times), known_values(threads)
    for thread in np.unique(range_threads):
        own = np.flatnonzero(range_threads == thread)
        asked = np.flatnonzero(known & (on == thread))
        inner = innermost(starts[own], ends[own], at[asked])
        found[asked] = np.where(inner >= 0, own[inner], -1)
    return found


def outermost(ranges: pl.DataFrame) -> pl.DataFrame:
    """The ranges that lie inside no other on their thread, by thread and start."""
    threads, starts, ends = (ranges[name].to_numpy() for name in ("thread", "start_ns", "end_ns"))
    order = np.lexsort((-ends, starts, threads))
    kept = []
    for own in np.split(order, np.flatnonzero(np.diff(threads[order])) + 1):
        reach = np.maximum.accumulate(ends[own])
        kept.append(own[np.append(True, reach[1:] > reach[:-1])[: len(own)]])
    return ranges[np.concatenate(kept)]
