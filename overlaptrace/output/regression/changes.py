"""What changed between a base and a candidate: budget parts, collectives, traffic and ranks."""

from collections.abc import Iterator, Sequence

from overlaptrace.model.comparison import GateResult, Metric, Move, PartChange, RankShift, Shift
from overlaptrace.model.results import PART_NAMES
from overlaptrace.output.render.document import Block, Bullets, Heading, Table, Text
from overlaptrace.regression.checks.metrics import excess
from overlaptrace.regression.checks.wording import pair_text
from overlaptrace.regression.differences.moves import collectives_text, move_name, overlap_text
from overlaptrace.regression.differences.traffic import differ
from overlaptrace.support.text import duration, shorten

_ROWS_SHOWN = 5
_NAME_WIDTH = 48
_FIGURES = ("Base", "Candidate", "Change")
# A move below this share of the base's exposed time is not worth a row.
_SMALLEST_MOVE = 0.02


def change_blocks(result: GateResult) -> Iterator[Block]:
    if lines := traffic_lines(result):
        yield from (Heading("Calls and bytes that changed"), Bullets(lines))
    levelled = ", at the base's speed" * (result.drift is not None)
    if shows_parts(result):
        rows = [[*part_names(part), *shift_cells(part)] for part in result.by_part]
        yield Heading(f"Step budget, of the typical step{levelled}")
        yield Table(["Part", "Changed most", *_FIGURES], rows, text_columns=2, clip=True)
    moves = notable_moves(result)
    headers = ["Collective", "Label", *_FIGURES]
    yield from _largest(f"Exposed time that moved{levelled}", headers, list(map(move_cells, moves)))
    if lines := [move_line(move) for move in moves[:_ROWS_SHOWN] if _has_story(move)]:
        yield Bullets(lines)
    if result.verdict != "pass" and len(result.by_rank) > 1:
        ranks = [[_rank_name(each), *shift_cells(each)] for each in _risen(result)]
        yield from _largest(f"Ranks with more exposed time{levelled}", ["Rank", *_FIGURES], ranks)


def _largest(title: str, headers: list[str], rows: Sequence[Sequence[str]]) -> Iterator[Block]:
    if rows:
        yield Heading(title)
        yield Table(headers, rows[:_ROWS_SHOWN], text_columns=len(headers) - len(_FIGURES))
    if len(rows) > _ROWS_SHOWN:
        yield Text(f"{len(rows) - _ROWS_SHOWN:,} more are in --format json.", "quiet")


def shows_parts(result: GateResult) -> bool:
    """Whether the step changed enough for its budget to be worth a table."""
    step_time = next(check for check in result.checks if check.name == "step_time")
    return bool(result.by_part) and abs(excess(step_time)) > 1


def part_names(part: PartChange) -> list[str]:
    """The part, and what changed most in it, as two cells."""
    found = []
    if part.name is not None:
        name = shorten(part.name, _NAME_WIDTH)
        found.append(f"{name} {duration(part.name_change_ns, signed=True)}")
    if part.rank is not None:
        found.insert(0, f"rank {part.rank} {duration(part.rank_change_ns, signed=True)}")
    return [PART_NAMES[part.part].capitalize(), ", ".join(found)]


def shift_cells(shift: Shift | PartChange) -> list[str]:
    change = duration(shift.change_ns, signed=True)
    return [duration(shift.base_ns), duration(shift.candidate_ns), change]


def notable_moves(result: GateResult) -> list[Move]:
    """Largest first, but rises before falls where the gate did not pass."""
    smallest = _SMALLEST_MOVE * result.base.typical.exposed_ns
    moves = [move for move in result.moves if abs(move.change_ns) > smallest]
    rises_first = result.verdict != "pass"
    return sorted(moves, key=lambda m: (rises_first and m.change_ns < 0, -abs(m.change_ns)))


def move_names(move: Move) -> list[str]:
    """Its collective and its label, as two cells. An arrow shows one that became another."""
    collectives = map(collectives_text, (move.base_collectives, move.candidate_collectives))
    labels = [_labels_text(move.base_labels), _labels_text(move.candidate_labels)]
    if move.base_labels == move.candidate_labels:
        labels = [shorten(move.base_labels[0] or "", _NAME_WIDTH)]
    return [" → ".join(dict.fromkeys(collectives)), " → ".join(labels)]


def _labels_text(labels: Sequence[str | None]) -> str:
    more = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
    return shorten(labels[0] or "no label", _NAME_WIDTH) + more


def move_cells(move: Move) -> list[str]:
    return [*move_names(move), *shift_cells(move)]


def _has_story(move: Move) -> bool:
    return move.overlap is not None or move.base_labels != move.candidate_labels


def move_line(move: Move) -> str:
    """Such as `all_gather under "fetch" now overlaps attention: 2.00 ms less is exposed.`"""
    relabelled = move.base_labels != move.candidate_labels
    facts = filter(None, ["changed its label" * relabelled, overlap_text(move)])
    amount = f"{duration(abs(move.change_ns))} {'more' if move.change_ns > 0 else 'less'}"
    return f"{move_name(move)} {' and '.join(facts)}: {amount} is exposed{' in all' * relabelled}."


def traffic_lines(result: GateResult) -> list[str]:
    """One for each collective whose calls or bytes changed."""

    def change(metric: Metric, before: float | None, after: float | None, unit: str) -> str | None:
        return (
            " to ".join(pair_text(metric, before, after)) + unit if differ(before, after) else None
        )

    lines = []
    for each in result.traffic:
        calls = change("calls", each.base_calls, each.candidate_calls, " calls")
        sizes = change("comm_bytes", each.base_bytes, each.candidate_bytes, "")
        figures = ", and from ".join(filter(None, (calls, sizes)))
        lines.append(f"{collectives_text([each.collective])} went from {figures} a step.")
    return lines


def _rank_name(shift: RankShift) -> str:
    return str(shift.rank) if shift.device is None else f"{shift.rank} (GPU {shift.device})"


def _risen(result: GateResult) -> list[RankShift]:
    smallest = _SMALLEST_MOVE * result.base.typical.exposed_ns
    return [shift for shift in result.by_rank if shift.change_ns > smallest]


def rise_lines(result: GateResult) -> Iterator[str]:
    """The operations, then the ranks, whose exposed time rose most."""
    for move in result.moves[:_ROWS_SHOWN]:
        if move.change_ns > 0:
            how = f"; it {text}" if (text := overlap_text(move)) else ""
            name = " ".join(filter(None, move_names(move)))
            yield f"{name}: {duration(move.change_ns, signed=True)} exposed per step{how}"
    for shift in _risen(result)[:_ROWS_SHOWN]:
        yield f"rank {_rank_name(shift)}: {duration(shift.change_ns, signed=True)} exposed per step"
