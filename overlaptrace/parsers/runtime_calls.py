"""What each CUDA, HIP and Level Zero call does, as far as it orders work."""

import re
from functools import lru_cache

_API = "(cuda|cu|hip)"
_KINDS = tuple(
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("record", rf"{_API}EventRecord"),
        ("wait", rf"{_API}StreamWaitEvent"),
        ("event_sync", rf"{_API}EventSynchronize"),
        ("stream_sync", rf"{_API}StreamSynchronize"),
        # Freeing memory waits for the whole device, unless it is ordered on a stream.
        ("device_sync", rf"{_API}((Device|Ctx|Thread)Synchronize|(Mem)?Free(Host)?(_v\d+)?$)"),
        (
            None,
            rf"{_API}(Event|Stream(?!Write|WaitValue)|Get|Device|Func|Occupancy|Pointer|Peek|Set"
            "|KernelGet|Ctx|Thread)",
        ),
        ("launch", r".*(Launch|Memcpy|Memset|Enqueue|StreamWrite|StreamWaitValue|ListAppend)"),
    )
)


@lru_cache(maxsize=1024)
def call_kind(name: str) -> str | None:
    """The `kind` of the table `calls`, or None for a call that only polls or sets an option."""
    return next((kind for kind, pattern in _KINDS if pattern.match(name)), "other")
