"""Refuses to pool launches whose traces show them to be of different jobs.

Only what a job does is compared, never how long it takes: launches of one job differ in that.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from overlaptrace.runs.discovery import Inputs
from overlaptrace.runs.placement import Capture, Launch
from overlaptrace.support.errors import InputError

# Routed traffic varies a little between launches, as do the kernels that an autotuner picks.
_TOLERANCE = 0.1
_COMPUTE_TOLERANCE = 0.25
_PLACE_POINTS = 5
COMPUTE = "compute kernels or operators"
PLACE = "place"
"""How much of a step's compute is launched before a collective is, on average, in per cent."""
_MEASURES = ("calls", "bytes", COMPUTE, PLACE)


@dataclass(frozen=True)
class StepWork:
    """What one rank does in its steps."""

    always_calls: set[str]
    ever_calls: set[str]
    """A collective of a few steps, as for logging, may fall outside another launch's capture."""
    usual: Mapping[tuple[str | None, str], list[int]]
    """For a collective and a measure such as `calls`: its values, unless they keep changing."""


def pairs_to_compare(inputs: Inputs, launches: Sequence[Launch]) -> Iterator[list[Capture]]:
    """One rank's captures from two launches, where nothing says that they are of one job."""
    if len(inputs.commits) > 1:
        return  # They are known to differ, and are pooled with a warning.
    runs = {
        file: each.launch and each.launch.parent for each in inputs.folders for file in each.files
    }
    for one, other in pairwise(launches):
        if (rank := min(one.keys() & other.keys(), default=None)) is not None:
            pair = [one[rank][0], other[rank][0]]
            if runs[pair[0].file] is None or runs[pair[0].file] != runs[pair[1].file]:
                yield pair


def refuse_unlike(pair: Sequence[Capture], work: Sequence[StepWork]) -> None:
    (one, other), (first, second) = pair, work
    devices = one.identity.device, other.identity.device
    differences = [f"device ({devices[0]} and {devices[1]})"] if len(set(devices)) > 1 else []
    missing = (first.always_calls - second.ever_calls) | (second.always_calls - first.ever_calls)
    differences += [f"whether they call {collective}" for collective in sorted(missing)]
    shared = first.usual.keys() & second.usual.keys()
    for key in sorted(shared, key=lambda key: (_MEASURES.index(key[1]), key[0] or "")):
        (collective, what), ours, theirs = key, first.usual[key], second.usual[key]
        if not any(_are_close(what, a, b) for a in ours for b in theirs):
            differences.append(
                f"when they launch {collective} (after {ours[0]} % and {theirs[0]} % of a step's "
                "compute)"
                if what == PLACE
                else f"{collective or 'their'} {what} in a step ({ours[0]:,} and {theirs[0]:,})"
            )
    if differences:
        raise InputError(
            f"{one.path} and {other.path} differ in {differences[0]}. Different runs are never "
            "pooled.",
            "Give one of them, or use `overlaptrace compare`. If they are launches of one "
            "job, put them in folders named launch-0, launch-1 and so on.",
            code="mixed_inputs",
            file=other.path,
        )


def _are_close(what: str, one: int, other: int) -> bool:
    if what == PLACE:
        return abs(one - other) <= _PLACE_POINTS
    return math.isclose(one, other, rel_tol=_COMPUTE_TOLERANCE if what == COMPUTE else _TOLERANCE)
