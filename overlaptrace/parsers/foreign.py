"""Sound files that overlaptrace does not read, and how to tell each, to refuse it by name."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.parsers.head import Head
from overlaptrace.support.errors import InputError

EXPECTED = "Give a torch.profiler trace, an Nsight Systems report or export, or a folder of them."
_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
_FIRST_FIELD = re.compile(rb"\n(" + _VARINT + rb")")
_XPLANE = rb"(?s)\n%b(\x08%b)?\x12.(/host:|/device:|Task Environment)" % (_VARINT, _VARINT)
_ASCEND_EVENT = re.compile(rb'"(Ascend Hardware|async_npu|AscendCL@\w+)"')
_XLA_JSON = (
    rb'\{\s*"displayTimeUnit":\s*"ns",\s*"metadata":\s*\{\s*"highres-ticks":\s*true\s*\}'
    rb'|(?s:[\[{].*"args":\s*\{\s*"name":\s*"/(host:CPU|device:[GT]PU:\d))'
)


@dataclass(frozen=True)
class Unread:
    """A kind of file that no reader takes."""

    cause: str
    """Completes "FILE: ..."."""
    matches: Callable[[Head], object] = lambda head: False
    remedy: str = EXPECTED
    may_hold_ranks: bool = False
    """Whether to warn when it is passed over in a folder."""
    categories: tuple[str, ...] = ()
    """Categories of Chrome trace events that give it away where its head does not."""

    def refusal(self, path: Path) -> InputError:
        return InputError.about(path, "wrong_format", f"{self.cause}.", self.remedy)


def _begins(pattern: bytes) -> Callable[[Head], object]:
    return lambda head: re.match(pattern, head.raw)


def _text_begins(pattern: bytes) -> Callable[[Head], object]:
    return lambda head: re.match(pattern, head.text)


def _profile(name: str, matches: Callable[[Head], object], *categories: str) -> Unread:
    cause = f"it is {name}, which overlaptrace does not read"
    return Unread(cause, matches, may_hold_ranks=True, categories=categories)


def _is_ascend(head: Head) -> bool:
    """Its host ops come first, and look like torch.profiler's, but in a bare list."""
    return bool(re.match(rb"\[\s*\{", head.text) and _ASCEND_EVENT.search(head.long_text))


def _is_perfetto(head: Head) -> bool:
    """A Perfetto trace is protobuf field 1 over and over, each holding a packet."""
    at = packets = 0
    while at < len(head.raw) - 10 and (field := _FIRST_FIELD.match(head.raw, at)):
        # Tokenizers and graphs are such lists too, but their entries begin with a name.
        if not packets and head.raw.startswith(b"\n", field.end()):
            return False
        at = field.end() + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(field[1]))
        packets += 1
    is_binary = re.search(rb"[\0-\x08]", head.text)
    return packets > 1 and at >= len(head.raw) - 10 and bool(is_binary)


LFS_POINTER = Unread(
    "it is a Git LFS pointer, not the file that it stands for",
    _text_begins(rb"version https://git-lfs\.github\.com/spec/"),
    "Fetch that with `git lfs pull`.",
    may_hold_ranks=True,
)
FOREIGN = (
    LFS_POINTER,
    _profile(
        "a trace of an MTIA accelerator",
        _text_begins(rb'(?s)\{.*?"deviceProperties":\s*\[\s*\{[^}]*"maxGridHeight"'),
        "mtia_ccp_events",
        "mtia_runtime",
        "mtia_insight",
    ),
    _profile("a trace of an Ascend NPU", _is_ascend, "async_npu", "async_task_queue"),
    _profile("rocprofv3's JSON output", _text_begins(rb'\{\s*"rocprofiler-sdk-tool"')),
    _profile("rocprofv3's CSV output", _text_begins(rb'"?Kind"?,"?Agent_Id"?,')),
    _profile("a rocpd database, as rocprofv3 writes", lambda head: head.has_table("rocpd_")),
    _profile("an XPlane profile of JAX, TensorFlow or XLA", _begins(_XPLANE)),
    _profile("the JSON view of an XPlane profile of JAX or TensorFlow", _text_begins(_XLA_JSON)),
    _profile("a Perfetto protobuf trace", _is_perfetto),
    Unread(
        "it is a PyTorch execution trace, which holds operators but no kernel times",
        _text_begins(rb'\{\s*"schema":\s*"\d[^"]*",\s*"pid"'),
    ),
    Unread(
        "it is packed with LZ4, 7-Zip or RAR, which overlaptrace does not read",
        _begins(rb"\x04\x22\x4d\x18|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07"),
        "Unpack it first.",
        may_hold_ranks=True,
    ),
)


def refuse_foreign_events(path: Path, categories: Collection[str]) -> None:
    """Raises InputError if a Chrome trace with events of these categories is of a foreign kind."""
    for kind in FOREIGN:
        if any(category in categories for category in kind.categories):
            raise kind.refusal(path)
