"""The two pieces of work that run in workers: storing some files, and reducing some ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from overlaptrace.model.job import R, Reducer
from overlaptrace.model.settings import Settings
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.runs.placement import Capture
from overlaptrace.runs.source import CaptureFacts
from overlaptrace.tables.batch import RawBatch, merged, of_process
from overlaptrace.tables.build import build_tables, communicates
from overlaptrace.tables.steps.marks import marked_steps
from overlaptrace.tables.steps.serving import ranges_from_functions
from overlaptrace.tables.storage.store import TABLES, Store, Stored

# Ops are most of a GPU trace, and its figures need none.
_FOR_FIGURES = ("work", "calls", "ranges", "messages")


@dataclass(frozen=True)
class StoredFiles:
    captures: list[list[Capture]]
    """For each file."""
    places: dict[Capture, Stored]
    trouble: str | None
    """Why the store could not be written, if so."""


def store_files(store: Store, files: Sequence[TraceFile], **options: Any) -> StoredFiles:
    """Parses the files unless they are stored, and describes their processes for placing."""
    found, trouble = store.add(files, **options)
    settings = store.settings
    captures, places = [list[Capture]() for _ in files], {}
    for file, own, processes in zip(files, captures, found, strict=True):
        for position, (identity, place) in enumerate(processes):
            # The members of the world group, for every rank, would grow with the square of the job.
            own.append(
                Capture(
                    file, msgspec.structs.replace(identity, groups=()), position, len(processes) > 1
                )
            )
            places[own[-1]] = place
    if unused := [each for each in places if not each.identity.has_work]:
        _note_idleness(unused, store.read([places[c] for c in unused], ("ranges", "ops")), settings)
    if doubtful := list(filter(_may_be_a_helper, places)):
        batch = store.read([places[each] for each in doubtful], ("work", "ranges"))
        for process, capture in enumerate(doubtful):
            capture.communicates = communicates(batch[process], settings.rules)
    return StoredFiles(captures, places, trouble)


def _note_idleness(captures: Sequence[Capture], batch: RawBatch, settings: Settings) -> None:
    steps = batch.counts(marked_steps(batch, settings.step_marker))
    for process, capture in enumerate(captures):
        capture.is_idle = not steps[process]
        capture.notes = [warning.message for warning in batch.warnings[process]]
        capture.notes += [
            f"events were dropped {why}." for why, names in batch.dropped[process].items() if names
        ]


def _may_be_a_helper(capture: Capture) -> bool:
    is_unsure = capture.identity.device == "cpu" or capture.shares_file
    return capture.identity.has_work and capture.claimed_rank is None and is_unsure


def reduce_batch(
    store: Store, function: Reducer[R], host: bool, places: dict[Capture, Stored]
) -> tuple[list[CaptureFacts], list[R]]:
    """Builds the tables of whole ranks from their captures, and applies `function`."""
    owners = [(capture.launch, capture.rank) for capture in places]
    trace, facts = build_tables(_read(store, places, host), owners, store.settings, host=host)
    return facts, list(function(trace))


def _read(store: Store, places: dict[Capture, Stored], host: bool) -> RawBatch:
    older_sglang = [
        process
        for process, capture in enumerate(places)
        if capture.is_named_by_sglang and not capture.identity.serves
    ]
    if host or older_sglang:
        batch = replace(store, host=True).read(list(places.values()), TABLES)
        functions = (ranges_from_functions(of_process(batch.ops, each)) for each in older_sglang)
        batch.ranges = merged([batch.ranges, *functions])
        return batch
    on_cpu = any(capture.identity.device == "cpu" for capture in places)
    batch = replace(store, host=False).read(
        list(places.values()), (*_FOR_FIGURES, *["ops"] * on_cpu)
    )
    if (marker := store.settings.step_marker) is not None:
        is_unmarked = batch.counts(marked_steps(batch, marker)) == 0
        if np.any(is_unmarked & batch.has_ops):  # The marker may name an op or a function.
            return _read(store, places, host=True)
    return batch
