"""The edits that the search tries, by what they do to the thing that holds the step.

A trace shows no data dependencies, so each module also says to which calls its edit may be made.
"""

from collections.abc import Callable, Iterable, Iterator

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host import host_bound, host_stalls, host_sync, kernel_gaps
from overlaptrace.analysis.findings.pattern import Pattern
from overlaptrace.analysis.findings.ranks import (
    pipeline_bubble,
    slow_link,
    stage_imbalance,
    straggler,
)
from overlaptrace.analysis.findings.schedule import (
    all_reduce_then_all_to_all,
    blocking_all_reduce,
    blocking_tp_collective,
    costly_overlap,
    exposed_collective,
    gather_between_dgrad_and_wgrad,
    gradient_buckets,
    kernel_fills_device,
    one_hardware_queue,
    queued_collective,
    redundant_reductions,
    small_blocking_calls,
    small_kernel_blocks_queue,
    weight_gathers,
)

_DROP = (
    redundant_reductions.find,
    small_blocking_calls.find,
    all_reduce_then_all_to_all.find,
    host_stalls.find,
    host_bound.find,
    kernel_gaps.find,
)
_MOVE = (
    gradient_buckets.find,
    weight_gathers.find,
    blocking_all_reduce.find,
    blocking_tp_collective.find,
    gather_between_dgrad_and_wgrad.find,
    small_kernel_blocks_queue.find,
    costly_overlap.find,
    pipeline_bubble.find,
    exposed_collective.find,
)
_LEVEL = (straggler.find, stage_imbalance.find, slow_link.find)
_TAKE_AWAY_A_WAIT = (
    queued_collective.find,
    kernel_fills_device.find,
    one_hardware_queue.find,
    host_sync.find,
)
_EDITS: tuple[Callable[[Context], Iterable[Pattern]], ...] = (
    *(*_DROP, *_MOVE, *_LEVEL, *_TAKE_AWAY_A_WAIT),
)


def find_patterns(context: Context) -> Iterator[Pattern]:
    return (pattern for find in _EDITS for pattern in find(context))
