"""Loads a saved result, and migrates what an earlier release wrote. The file is only read.

This is the one place that knows of earlier layouts. It fills in what follows from the stored
figures. The rest stays null or empty, which all other code takes for unknown.

Earlier releases stored medians in the summary's `step_*` keys. The first also stored no typical
step, gaps, step budget, kernels or idle time, and no calls and bytes by operation.
"""

from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from overlaptrace.analysis.overlap.typical import typical_fields
from overlaptrace.model.results import Analysis, RankFigures, Summary
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.runs.saved_result import SAVE_AGAIN, SavedResult, read_result
from overlaptrace.support.errors import InputError

_LEFT_OUT = TraceWarning(
    Code.LEFT_OUT,
    "this result was saved without a step budget, kernels, or calls and bytes by collective, so "
    "those are left out. Save it again to get them.",
)


def load_result(path: Path) -> Analysis:
    saved = _migrated(read_result(path))
    try:
        summary = msgspec.convert(saved.summary, Summary, strict=False)
    except msgspec.ValidationError as error:
        raise InputError.about(
            path, "damaged", f"its summary is damaged: {error}.", SAVE_AGAIN
        ) from None
    fields = asdict(saved)
    fields["summary"] = summary
    return Analysis(**fields)


def _migrated(saved: SavedResult) -> SavedResult:
    if saved.kinds:  # Its typical step is that of the first kind, and not of its own ranks.
        return saved
    if saved.summary.get("typical") is None:
        ranks = list(map(_with_gaps, saved.ranks))
        saved = replace(saved, ranks=ranks, warnings=[*saved.warnings, _LEFT_OUT])
    return replace(saved, summary=saved.summary | typical_fields(saved.ranks))


def _with_gaps(entry: RankFigures) -> RankFigures:
    """Takes the gaps from where the steps began."""
    later = [
        replace(step, gap_ns=max(0, step.start_ns - before.start_ns - before.duration_ns))
        if step.step == before.step + 1
        and step.start_ns is not None
        and before.start_ns is not None
        else step
        for before, step in pairwise(entry.steps)
    ]
    return replace(entry, steps=[entry.steps[0], *later])
