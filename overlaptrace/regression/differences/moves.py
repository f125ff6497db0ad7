"""Which collective moved, and under what compute."""

from collections.abc import Iterator, Sequence
from typing import Literal

from overlaptrace.model.comparison import Move
from overlaptrace.regression.differences.traffic import differ
from overlaptrace.regression.statistics.samples import (
    OperationFigures,
    OperationKey,
    SampledRun,
    summed,
)
from overlaptrace.support.grouping import grouped

_ABSENT = OperationFigures()
# A change in hidden time explains a change in exposed time if it is at least this share of it.
_EXPLAINING_SHARE = 0.25
NEXT_TO_NONE = 0.1

_Keys = list[OperationKey]


def find_moves(base: SampledRun, candidate: SampledRun) -> list[Move]:
    """Largest rise in exposed time first.

    Calls that left one label for another are one move, and so are collectives that replaced each
    other under a label. Taken apart, each would look like a large rise and a large fall.
    """
    by_calls = all(
        each.calls is not None for side in (base, candidate) for each in side.operations.values()
    )

    def presence(side: SampledRun, key: OperationKey) -> float:
        figures = side.operations.get(key, _ABSENT)
        return (figures.calls or 0) if by_calls else figures.mean_exposed_ns > 0

    def exchanges(keys: _Keys, field: str) -> Iterator[tuple[_Keys, _Keys]]:
        """Among operations alike in `field`: those that lost calls, and those that got some."""
        for own in grouped(keys, lambda key: getattr(key, field)).values():
            changed = [key for key in own if differ(presence(base, key), presence(candidate, key))]
            lost = [key for key in changed if presence(candidate, key) < presence(base, key)]
            got = [key for key in changed if presence(candidate, key) > presence(base, key)]
            if lost and got:
                yield lost, got

    keys, moves = list(base.operations | candidate.operations), []
    for field in ("collective", "label"):
        found = list(exchanges(keys, field))
        moves += [_move(base, candidate, lost, got) for lost, got in found]
        taken = {key for lost, got in found for key in lost + got}
        keys = [key for key in keys if key not in taken]
    moves += [_move(base, candidate, [key], [key]) for key in keys]
    return sorted(moves, key=lambda move: -move.change_ns)


def _move(base: SampledRun, candidate: SampledRun, lost: _Keys, got: _Keys) -> Move:
    before, after = (
        [side.operations.get(key, _ABSENT) for key in dict.fromkeys(lost + got)]
        for side in (base, candidate)
    )
    base_ns, candidate_ns = (sum(each.exposed_ns for each in own) for own in (before, after))
    overlap, compute = _change_of_cover(before, after, candidate_ns - base_ns)
    return Move(
        base_ns=base_ns,
        candidate_ns=candidate_ns,
        change_ns=candidate_ns - base_ns,
        base_collectives=list(dict.fromkeys(key.collective for key in lost)),
        candidate_collectives=list(dict.fromkeys(key.collective for key in got)),
        base_labels=list(dict.fromkeys(key.label for key in lost)),
        candidate_labels=list(dict.fromkeys(key.label for key in got)),
        overlap=overlap,
        compute=compute,
    )


def _change_of_cover(
    before: Sequence[OperationFigures], after: Sequence[OperationFigures], change_ns: float
) -> tuple[Literal["began", "more", "less", "ended"] | None, str | None]:
    """How the overlap changed and with which compute, if that explains the exposed time."""
    if not change_ns or any(each.calls is None for each in (*before, *after)):
        return None, None
    old, new = (summed([each.hidden_by for each in own]) for own in (before, after))
    less, more = (new, old) if change_ns > 0 else (old, new)
    if sum(more.values()) - sum(less.values()) < _EXPLAINING_SHARE * abs(change_ns):
        return None, None
    compute = max(more, key=lambda name: more[name] - less.get(name, 0))
    if change_ns < 0:
        return "began" if old.get(compute, 0) < NEXT_TO_NONE * new[compute] else "more", compute
    return "ended" if sum(new.values()) < NEXT_TO_NONE * sum(old.values()) else "less", compute


def move_name(move: Move) -> str:
    """Such as `all_gather under "fetch weights"`."""
    labels = [label for label in move.candidate_labels if label]
    under = f' under "{labels[0]}"' if labels and move.base_labels == move.candidate_labels else ""
    return (collectives_text(move.candidate_collectives) or "communication") + under


def collectives_text(collectives: Sequence[str | None]) -> str:
    return " and ".join(name or "unnamed" for name in collectives)


def overlap_text(move: Move) -> str | None:
    """Such as `now overlaps attention`."""
    compute = "its own compute" if move.compute in move.candidate_labels else move.compute
    texts = {
        "began": f"now overlaps {compute}",
        "more": f"overlaps {compute} more",
        "less": f"overlaps {compute} less",
        "ended": f"no longer overlaps {compute}",
    }
    return move.overlap and texts[move.overlap]
