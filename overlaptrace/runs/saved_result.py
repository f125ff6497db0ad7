"""Reads a result that was saved with `analyze --format json`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from overlaptrace.model.results import SCHEMA_VERSION, Analysis, Figures
from overlaptrace.model.settings import Limits
from overlaptrace.parsers.content import read_text
from overlaptrace.parsers.formats import SAVED_RESULT, identify
from overlaptrace.parsers.head import Head
from overlaptrace.runs.archives import locate, peeking
from overlaptrace.runs.stored import check_version, decode_stored
from overlaptrace.support.errors import InputError

SAVE_AGAIN = "Save it again with `overlaptrace analyze --format json`."


class SavedResult(Analysis, frozen=True, kw_only=True):
    """An analysis as its file has it."""

    summary: dict[str, Any]  # type: ignore[assignment]


class _Envelope(msgspec.Struct):
    """Just enough of a stored file to tell what it is before trusting its layout."""

    schema_version: int | None = None
    ranks: msgspec.Raw = msgspec.Raw()


def is_saved_result(path: Path) -> bool:
    """Whether it is the JSON output of any of our commands."""
    with _on_disk(path) as file:
        return file.is_file() and identify(Head(file)) is SAVED_RESULT


def holds_an_analysis(path: Path) -> bool:
    """Whether a saved result is that of `analyze`, which can stand for the traces."""
    try:
        return bool(msgspec.json.decode(read_text(path), type=_Envelope).ranks)
    except (msgspec.DecodeError, RecursionError):
        return False


def _on_disk(path: Path) -> AbstractContextManager[Path]:
    if (location := locate(path)) is None or location.archive == path:
        return nullcontext(path)
    return peeking(path, Limits(), lambda member: member == location.member)


def read_result(path: Path) -> SavedResult:
    """Reads and checks a result. `load_result` makes an analysis of it, and is the one to call."""
    with _on_disk(path) as file:
        text = read_text(file)
    envelope = decode_stored(path, text, _Envelope, SAVE_AGAIN)
    check_version(path, envelope.schema_version, SCHEMA_VERSION)
    if not envelope.ranks:
        raise InputError.about(
            path,
            "wrong_format",
            "this is the output of another command than analyze, or a brief.",
            SAVE_AGAIN,
        )
    result = decode_stored(path, text, SavedResult, SAVE_AGAIN)
    if (fault := _fault_in(result)) is not None:
        raise InputError.about(path, "damaged", f"{fault}.", SAVE_AGAIN)
    return result


def _fault_in(result: Analysis) -> str | None:
    if not result.ranks:
        return "it holds no ranks"
    if fault := next(filter(None, map(_fault_in, result.kinds)), None):
        return fault
    if len({(entry.launch, entry.rank, entry.device) for entry in result.ranks}) < len(
        result.ranks
    ):
        return "it holds the same rank twice"
    for entry in result.ranks:
        figures: list[Figures] = [entry, *entry.steps]
        if not entry.steps:
            return f"rank {entry.rank} has no steps"
        if len({step.budget is None for step in entry.steps}) > 1:
            return f"only some steps of rank {entry.rank} have a budget"
        if any(
            values is not None and len(values) != len(entry.steps)
            for each in entry.operations
            for values in (each.step_exposed_ns, each.step_calls, each.step_bytes)
        ):
            return f"the operations of rank {entry.rank} do not match its steps"
        if any(step.duration_ns < 0 for step in entry.steps) or not all(
            0 <= each.hidden_ns <= each.comm_ns < 2**63
            and each.exposed_ns == each.comm_ns - each.hidden_ns
            for each in figures
        ):
            return f"the figures of rank {entry.rank} contradict each other"
    return None
