"""Loads a saved result as the analysis that its traces would give."""

from pathlib import Path

from msgspec.structs import replace

from overlaptrace.analysis.overlap.typical import typical_of_ranks, with_typical
from overlaptrace.model.results import Analysis
from overlaptrace.runs.saved_result import read_result


def load_result(path: Path) -> Analysis:
    """Reads a saved result, and fills in its typical step and the keys that follow from it.

    A file in format 1 may lack `typical`, and may hold medians in those keys. It is only read.
    """
    result = read_result(path)
    if result.kinds:
        return result
    typical = result.summary.typical or typical_of_ranks(result.ranks)
    return replace(result, summary=with_typical(result.summary, typical, result.ranks))
