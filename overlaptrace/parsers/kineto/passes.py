"""One pass over a torch.profiler file, from its header to its tail."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from overlaptrace.model.settings import Settings
from overlaptrace.parsers.chrome.scanner import Scanner
from overlaptrace.parsers.chrome.segments import Scanned, SegmentMap, scan_in_order, scan_spread
from overlaptrace.parsers.content import ByteStream
from overlaptrace.parsers.kineto.columns import Columns, Wanted
from overlaptrace.parsers.kineto.metadata import parse_metadata


@dataclass
class ScannedFile:
    """Everything that one pass over the file found."""

    header: bytes | None
    parts: list[Scanned] = field(default_factory=list)
    stream_damage: str | None = None

    @property
    def columns(self) -> list[Columns]:
        return [part.columns for part in self.parts]


def scan_file(
    path: Path,
    settings: Settings,
    wanted: Wanted | None,
    spread: SegmentMap | None,
    advance: Callable[[int], None],
) -> ScannedFile:
    """`advance` is told how many bytes of the file have been read."""
    stream = ByteStream(path, settings.limits.max_trace_bytes)
    scanner = Scanner(path, iter(stream), settings.limits)
    file = ScannedFile(scanner.read_header())
    if wanted is None:
        # Host ops matter only without device work, and the header usually tells.
        hints = parse_metadata(file.header, None)
        on_gpu = bool(hints.devices) or "nccl" in hints.backend
        wanted = Wanted(ops=not on_gpu, step_marker=settings.step_marker)
    if spread is not None and stream.is_plain:
        parts = scan_spread(path, settings.limits, wanted, scanner.offset, spread)
    else:
        parts = scan_in_order(scanner, wanted)
    for part in parts:
        file.parts.append(part)
        advance(part.end if stream.is_plain else stream.position)
    file.stream_damage = stream.damage
    return file
