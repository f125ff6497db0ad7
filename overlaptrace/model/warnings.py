"""Warnings travel with results as data, so that every output format can show them."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of


class Code(StrEnum):
    """Every warning that a command can give."""

    CUT_OFF = "cut_off"
    REPAIRED_EVENTS = "repaired_events"
    DROPPED_EVENTS = "dropped_events"
    DROPPED_COMMUNICATION = "dropped_communication"
    DAMAGED_METADATA = "damaged_metadata"
    ROUNDED_TIMES = "rounded_times"
    OVERLONG_ROW = "overlong_row"
    MERGED_STREAMS = "merged_streams"
    GLOO_POINT_TO_POINT = "gloo_point_to_point"
    OPAQUE_GRAPHS = "opaque_graphs"
    RANK_GUESSED = "rank_guessed"
    MISSING_RANKS = "missing_ranks"
    LAUNCHES_WITHOUT_KERNELS = "launches_without_kernels"
    KERNELS_MISSING = "kernels_missing"
    WORK_OUTSIDE_STEPS = "work_outside_steps"
    LAUNCHES_MISSING = "launches_missing"
    EMPTY_STEPS = "empty_steps"
    WAITED_FOR_REQUESTS = "waited_for_requests"
    UNEVEN_STEPS = "uneven_steps"
    FILES_POOLED = "files_pooled"
    FILE_PASSED_OVER = "file_passed_over"
    DIFFERENT_COMMITS = "different_commits"
    STEPS_RENUMBERED = "steps_renumbered"
    NO_STEPS_MATCHED = "no_steps_matched"
    NO_COMMUNICATION = "no_communication"
    NO_WORK = "no_work"
    RANGES_ONLY = "ranges_only"
    EMULATED_LINK = "emulated_link"
    EMULATED_RANKS = "emulated_ranks"
    CPU_RUN = "cpu_run"
    RUN_NOTE = "run_note"
    UNMATCHED_COLLECTIVES = "unmatched_collectives"
    NOT_REPLAYED = "not_replayed"
    CACHE_UNAVAILABLE = "cache_unavailable"
    SILENT_STEPS = "silent_steps"
    SIDES_DIFFER = "sides_differ"
    LEFT_OUT = "left_out"
    FEW_LAUNCHES = "few_launches"
    NO_REPORT = "no_report"
    WORKLOAD_UNAVAILABLE = "workload_unavailable"


class TraceWarning(Struct, frozen=True, omit_defaults=True):
    """Something that limits how far the figures can be trusted.

    `code` is plain text, so that a result saved by a later release still opens.
    """

    code: str
    message: str
    files: tuple[str, ...] = ()
    """The trace files that it is about, if it is about single files."""


def one_of_each_kind(warnings: Iterable[TraceWarning]) -> list[TraceWarning]:
    """For people to read: of each kind, one file's warning and a count of the other files.

    Warnings of one kind that are about no file are joined.
    """
    shown = []
    for code, own in grouped(warnings, lambda warning: warning.code).items():
        about_files = [warning for warning in own if warning.files]
        sentences = [warning.message for warning in own if not warning.files]
        if about_files:
            first = about_files[0]
            same = [warning for warning in about_files if warning.files == first.files]
            others = {file for warning in about_files for file in warning.files} - {*first.files}
            count = f"Likewise in {count_of(len(others), 'more file')}; --format json has each."
            sentences[:0] = [*(warning.message for warning in same), *([count] if others else [])]
        shown.append(TraceWarning(code, " ".join(dict.fromkeys(sentences))))
    return shown
