"""The fields and arguments of an event that are worth decoding. All others are skipped."""

from decimal import Decimal
from typing import Annotated, Any

from msgspec import Meta, Struct, field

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


class HostArgs(Struct, gc=False):
    """Of an op or a call. Each kind has a struct of its own, as every field slows every key."""

    correlation: int = ABSENT
    rank: int | str | None = None
    """Added by scripts that merge the traces of several ranks."""
    sequence: Any = field(default=None, name="Sequence number")
    forward_thread: Any = field(default=None, name="Fwd thread id")


class Shapes(Struct, gc=False):
    dims: Any = field(default=None, name="Input Dims")
    types: Any = field(default=None, name="Input type")


class DeviceArgs(Struct, gc=False):
    """Of a kernel, a copy or a memset."""

    device: int = ABSENT
    stream: int = ABSENT
    correlation: int = ABSENT
    grid: Dimensions = Dimensions(0)
    block: Dimensions = Dimensions(0)
    bytes: int = ABSENT
    rank: int | str | None = None
    collective: Any = field(default=None, name="Collective name")


class MessageArgs(Struct, gc=False):
    """These are untyped: writers disagree on them, and they are checked on use."""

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


class SyncArgs(Struct, gc=False):
    device: int = ABSENT
    stream: int = ABSENT
    correlation: int = ABSENT
    on_stream: Any = field(default=None, name="wait_on_stream")
    on_correlation: Any = field(default=None, name="wait_on_cuda_event_record_corr_id")


class KinetoEvent(Event, gc=False):
    @property
    def is_work(self) -> bool:
        return category_of(self.cat) in WORK_CATEGORIES


class ExactEvent(KinetoEvent, gc=False):
    """For fractional microseconds since the epoch, which a float resolves only to 250 ns."""

    ts: Decimal = Decimal(ABSENT)  # type: ignore[assignment]
