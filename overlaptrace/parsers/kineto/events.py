"""The fields of a trace event that are worth decoding. The decoder skips all others."""

from decimal import Decimal
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

from overlaptrace.parsers.chrome.events import ABSENT, Event

# Later times, added to a base time, would not fit 64 bits as nanoseconds.
LATEST_MICROSECOND = 4 * 10**15

Extent = Annotated[int, Meta(ge=0, le=2**31)]
MinorExtent = Annotated[int, Meta(ge=0, le=2**16 - 1)]

# As `category_of` spells them. `memcpy`, `memset`, `runtime` and `operator` are from 2021.
WORK_CATEGORIES = {
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
}
CALL_CATEGORIES = ("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "runtime")
OP_CATEGORIES = ("cpu_op", "operator")
ANNOTATION = "user_annotation"
SYNC = "cuda_sync"
SYNC_KINDS = {
    "Stream Wait Event": "wait",
    "Event Sync": "event_sync",
    "Stream Sync": "stream_sync",
    "Context Sync": "device_sync",
}
EVENT_RECORD = "cuda_event"
PYTHON_FUNCTION = "python_function"


def category_of(cat: str) -> str:
    """An event's `cat` in one spelling. Files from 2021 capitalise it."""
    return cat.strip().lower()


class Dimensions(Struct, array_like=True, frozen=True, gc=False):
    x: Extent
    y: MinorExtent = 1
    z: MinorExtent = 1


class Args(Struct, frozen=True, gc=False):
    """The rare fields are untyped: writers disagree on them, and they are checked on use."""

    correlation: int = ABSENT
    device: int = ABSENT
    stream: int = ABSENT
    grid: Dimensions = Dimensions(0)
    block: Dimensions = Dimensions(0)
    bytes: int = ABSENT
    rank: int | str | None = None
    """Added by scripts that merge the traces of several ranks."""
    collective: Any = field(default=None, name="Collective name")
    elements_in: Any = field(default=None, name="In msg nelems")
    elements_out: Any = field(default=None, name="Out msg nelems")
    dtype: Any = None
    group: Any = field(default=None, name="Process Group Name")
    group_description: Any = field(default=None, name="Process Group Description")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    source: Any = field(default=None, name="Src Rank")
    destination: Any = field(default=None, name="Dst Rank")
    group_size: Any = field(default=None, name="Group size")
    seq: Any = field(default=None, name="Seq")
    on_stream: Any = field(default=None, name="wait_on_stream")
    on_correlation: Any = field(default=None, name="wait_on_cuda_event_record_corr_id")
    # Every op carries these, and only a collective's are needed.
    input_dims: Raw = field(default=Raw(), name="Input Dims")
    input_types: Raw = field(default=Raw(), name="Input type")


class KinetoEvent(Event, gc=False):
    args: Args = Args()

    @property
    def is_work(self) -> bool:
        return category_of(self.cat) in WORK_CATEGORIES


class AutogradArgs(Args, frozen=True, gc=False):
    sequence: Any = field(default=None, name="Sequence number")
    forward_thread: Any = field(default=None, name="Fwd thread id")


class AutogradEvent(KinetoEvent, gc=False):
    """For a trace with stacks, in which backward work is tied to the forward that made it."""

    args: AutogradArgs = AutogradArgs()


class ExactEvent(AutogradEvent, gc=False):
    """For fractional microseconds since the epoch, which a float resolves only to 250 ns."""

    ts: Decimal = Decimal(ABSENT)  # type: ignore[assignment]
