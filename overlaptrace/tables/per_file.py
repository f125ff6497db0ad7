"""The work done for one file, wherever that runs: read it or its cached tables, and reduce it.

As in `parsers.reading`, whatever needs polars is imported late.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from overlaptrace.model.results import RankFigures
from overlaptrace.model.settings import Settings
from overlaptrace.parsers.chrome.segments import SegmentMap
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.parsers.reading import read_file as read_raw
from overlaptrace.support.errors import NoWorkError
from overlaptrace.tables import cache

if TYPE_CHECKING:
    from overlaptrace.analysis.explain import Digest
    from overlaptrace.model.trace import Trace
    from overlaptrace.tables.build import Recording

R = TypeVar("R")

# Listing the cache costs time, so a process trims it only after writing this share of its bound.
_TRIM_AFTER_SHARE = 0.02
_untrimmed_bytes: float = float("inf")


@dataclass
class FileResult(Generic[R]):
    processes: list[tuple[Identity, R]]
    cache_trouble: str | None
    no_work: NoWorkError | None = None
    """An error only if no file beside it has any."""


def reduce_file(
    settings: Settings,
    reduce: Callable[["Trace"], R],
    file: TraceFile,
    spread: SegmentMap | None = None,
    advance: Callable[[int], None] = lambda done: None,
) -> FileResult[R]:
    try:
        recordings, trouble = _recordings(file, settings, spread, advance)
    except NoWorkError as error:
        return FileResult([], None, error)
    return FileResult([(each.identity, reduce(each.trace)) for each in recordings], trouble)


def whole_trace(trace: "Trace") -> "Trace":
    return trace


def figures(trace: "Trace") -> list[RankFigures]:
    from overlaptrace.analysis.overlap.figures import rank_figures

    return rank_figures(trace)


def digests(trace: "Trace") -> list["Digest"]:
    from overlaptrace.analysis.explain import digest_rank

    return digest_rank(trace)


def read_file(
    file: TraceFile,
    settings: Settings,
    *,
    scratch: Path | None = None,
    spread: SegmentMap | None,
    advance: Callable[[int], None],
) -> list["Recording"]:
    from overlaptrace.tables.build import assemble

    options = ReadOptions(
        shown=file.shown,
        limits=settings.limits,
        nsys=settings.nsys,
        scratch=scratch,
        segment_map=spread,
        advance=advance,
    )
    return [assemble(file.shown, each, settings) for each in read_raw(file, options)]


def _recordings(
    file: TraceFile, settings: Settings, spread: SegmentMap | None, advance: Callable[[int], None]
) -> tuple[list["Recording"], str | None]:
    if not settings.cache:
        return read_file(file, settings, spread=spread, advance=advance), None
    entry = cache.entry_path(file.path, settings)
    if os.path.exists(entry):  # noqa: PTH110 - false, not an error, for a folder out of reach
        from overlaptrace.tables.store import fetch

        if (cached := fetch(entry)) is not None:
            return cached, None
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        return read_file(file, settings, spread=spread, advance=advance), str(error)
    scratch = entry.parent if os.access(entry.parent, os.W_OK) else None
    recordings = read_file(file, settings, scratch=scratch, spread=spread, advance=advance)
    from overlaptrace.tables.store import store

    global _untrimmed_bytes
    try:
        _untrimmed_bytes += store(entry, recordings)
        if _untrimmed_bytes > _TRIM_AFTER_SHARE * settings.max_cache_bytes:
            _untrimmed_bytes = 0
            cache.trim(entry.parent, settings.max_cache_bytes)
    except OSError as error:
        return recordings, str(error)
    return recordings, None
