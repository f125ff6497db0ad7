"""Communication that shows only through the pauses between queued kernels."""

from collections.abc import Iterator

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.model.trace import DURATION

_SHARE_OF_EXPOSED = 0.25


def find(context: Context) -> Iterator[Pattern]:
    gaps = context.stretches.filter("is_gap")
    exposed, in_gaps = (each.select(DURATION.sum()).item() for each in (context.stretches, gaps))
    if context.graph.on_cpu or in_gaps <= _SHARE_OF_EXPOSED * exposed:
        return
    yield Pattern(
        code="kernel_gaps",
        message="communication shows through gaps of a few microseconds between queued kernels "
        "(their cause reads unknown).",
        places=places(gaps, DURATION, "name"),
        proven=True,
    )
