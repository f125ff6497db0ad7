"""What placing a process needs to know of its events: where and when it worked."""

import polars as pl
from msgspec.structs import replace

from overlaptrace.parsers.host_ranges import ENGINE_STEP, NAME
from overlaptrace.parsers.raw import RawProcess


def with_extent(process: RawProcess) -> RawProcess:
    """Fills in the identity's `device`, `has_work`, `serves`, `start_ns` and `end_ns`."""
    identity, work = process.identity, process.work
    if work.is_empty():
        device, work = "cpu", _work_on_a_cpu(process)
    else:
        used = set(work["device"].unique())
        models = {each.name for each in identity.devices if each.device in used and each.name}
        device = ", ".join(sorted(models)) or "gpu"
    timed = process.ranges if work.is_empty() else work
    process.identity = replace(
        identity,
        device=device,
        has_work=not work.is_empty(),
        serves=process.ranges["name"].str.contains(ENGINE_STEP).any(),
        start_ns=timed["start_ns"].min() or 0,
        end_ns=timed["end_ns"].max() or 0,
    )
    return process


def _work_on_a_cpu(process: RawProcess) -> pl.DataFrame:
    found = [process.ranges.filter(NAME.str.contains("^(comm|compute|emulated):"))]
    if process.ops is not None:
        found.append(process.ranges.filter(NAME.str.starts_with("gloo:")))
        found.append(process.ops.filter(NAME.str.starts_with("aten::")))
    return pl.concat(frame.select("start_ns", "end_ns") for frame in found)
