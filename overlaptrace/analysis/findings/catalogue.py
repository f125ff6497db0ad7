"""The tests of all findings."""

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
    gather_between_dgrad_and_wgrad,
    kernel_fills_device,
    late_gradient_all_reduce,
    missing_prefetch,
    one_hardware_queue,
    small_kernel_blocks_queue,
    unbucketed_gradients,
)

TESTS: tuple[Callable[[Context], Iterable[Pattern]], ...] = (
    all_reduce_then_all_to_all.find,
    blocking_all_reduce.find,
    blocking_tp_collective.find,
    gather_between_dgrad_and_wgrad.find,
    kernel_fills_device.find,
    late_gradient_all_reduce.find,
    missing_prefetch.find,
    one_hardware_queue.find,
    small_kernel_blocks_queue.find,
    unbucketed_gradients.find,
    host_bound.find,
    host_stalls.find,
    host_sync.find,
    kernel_gaps.find,
    pipeline_bubble.find,
    slow_link.find,
    stage_imbalance.find,
    straggler.find,
)


def find_patterns(context: Context) -> Iterator[Pattern]:
    return (pattern for test in TESTS for pattern in test(context))
