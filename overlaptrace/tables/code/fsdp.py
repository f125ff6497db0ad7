"""The modules that FSDP2 names in its own ranges, such as `FSDP::all_gather (layers.0)`."""

import re

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.batch import THREAD
from overlaptrace.tables.training.marks import around, by_name

ROOT = "(root)"
"""FSDP gives the outermost module no name."""

_RANGE = re.compile(
    r"FSDP::(all_gather\w*|root_pre_forward|(?:pre|post)_(?:for|back)ward\w*)(?: \((.*)\))?"
)
_MODULE = ("process", "name")
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module"}
_CALLS = {"pre_forward": "post_forward", "pre_backward": "post_backward_accumulate"}


def fsdp_ranges(ranges: pl.DataFrame) -> pl.DataFrame:
    """FSDP's ranges, each with its `action`, and with its module as `name`.

    `called_on` and `called_ns` are the thread and time of that module's first forward pass.
    """
    own = ranges.filter(NAME.str.starts_with("FSDP::"))
    action, name = by_name(own["name"], _action), by_name(own["name"], _module)
    own = own.select(*THREAD, "start_ns", "end_ns", action=action, name=name).drop_nulls("name")
    calls = own.filter(action="pre_forward").sort("start_ns").unique(_MODULE, keep="first")
    calls = calls.select(*_MODULE, called_on="thread", called_ns="start_ns")
    return own.join(calls, on=_MODULE, how="left", maintain_order="left")


def fsdp_modules(fsdp: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """For each row, the module of the hook that enqueued it, or else the one that was running."""
    return around(fsdp, rows)["name"].fill_null(around(_module_calls(fsdp), rows)["name"])


def _module_calls(fsdp: pl.DataFrame) -> pl.DataFrame:
    """Each module's forward and backward pass, from the hook before it to the hook after it."""
    calls = []
    for before, after in _CALLS.items():
        hooks = fsdp.filter(pl.col("action").is_in([before, after])).sort("start_ns")
        following = pl.col("action", "end_ns").shift(-1).over(*THREAD, "name")
        calls.append(
            hooks.with_columns(following.name.prefix("next_"))
            .filter(action=before, next_action=after)
            .select(*THREAD, "start_ns", "name", end_ns="next_end_ns")
        )
    return pl.concat(calls)


def _action(name: str) -> str | None:
    return found[1] if (found := _RANGE.match(name)) else None


def _module(name: str) -> str | None:
    if (found := _RANGE.match(name)) is None:
        return None
    paths = (path.split(".") for path in (found[2] or "").split(", "))
    plain = (".".join(part for part in path if part not in _WRAPPED) for path in paths)
    # A bare index, as in a Sequential, would not look like a module.
    return ", ".join(f"{ROOT}.{path}" if path[:1].isdigit() else path for path in plain) or ROOT
