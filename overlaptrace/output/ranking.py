"""The ranking of an experiment's variants, for people and as CSV."""

from collections.abc import Sequence

from overlaptrace.model.ranking import RankedVariant, Ranking, StepTime
from overlaptrace.output.comparison import comparison_document
from overlaptrace.output.data import Record, to_csv
from overlaptrace.output.document import Block, Bullets, Document, Heading, Table, Text
from overlaptrace.support.text import MISSING, duration, percent, size

_HEADERS = [
    "Variant",
    "Launches",
    "Step",
    "Slower by",
    "Without profiler",
    "Exposed",
    "Peak memory",
]


def ranking_document(ranking: Ranking) -> Document:
    timed = [(row.name, row.step) for row in ranking.variants if row.step]
    unprofiled = [
        (row.name, row.unprofiled_step) for row in ranking.variants if row.unprofiled_step
    ]
    best_ns = timed[0][1].mean_ns if timed else 0
    blocks: list[Block] = list(
        comparison_document(ranking.comparison) if ranking.comparison else []
    )
    blocks += [
        Heading("Variants by step time"),
        Table(_HEADERS, [_cells(row, best_ns) for row in ranking.variants]),
    ]
    lines: list[str | Text] = []
    if any(time.interval_ns for _, time in timed):
        blocks.append(Text("Means over launches, with 95 % intervals.", "quiet"))
        lines += _ties(timed, "") if len(timed) > 1 else []
        lines += _without_profiler(timed, unprofiled)
    elif len(timed) > 1:
        lines.append(
            "With one launch each, no variants can be told apart: launches of one command differ "
            "too. Repeat the command with --repeats 3 and the same --out."
        )
    lines += [Text(f"{r.name} failed: {r.failure}", "bad") for r in ranking.variants if r.failure]
    return [*blocks, Bullets(lines)] if lines else blocks


def _cells(row: RankedVariant, best_ns: float) -> list[str | Text]:
    if row.step is None:
        return [row.name, "", Text("failed", "bad"), "", "", "", ""]
    behind = 100 * (row.step.mean_ns / best_ns - 1) if best_ns else 0
    return [
        row.name,
        str(len(row.launches)),
        _time(row.step),
        percent(behind, decimals=1) if behind else "",
        _time(row.unprofiled_step),
        duration(row.exposed_ns),
        size(row.peak_memory_bytes),
    ]


def _time(time: StepTime | None) -> str:
    if time is None:
        return MISSING
    if time.interval_ns is None or not time.mean_ns:
        return duration(time.mean_ns)
    margin = 100 * (time.interval_ns[1] / time.mean_ns - 1)
    return f"{duration(time.mean_ns)} ±{margin:.{0 if margin >= 10 else 1}f} %"


def _ties(timed: Sequence[tuple[str, StepTime]], lead: str) -> list[str]:
    """The verdict on the fastest, then each other group of variants that are all tied."""
    best, time = timed[0]
    if time.tied_with:
        lines = [f"{lead}{best} cannot be told apart from {_listed(time.tied_with)}."]
    else:
        lines = [f"{lead}{best} is the fastest, by more than the noise between launches."]
    covered = {best, *time.tied_with}
    for position, (name, time) in enumerate(timed[1:], 1):
        slower = [other for other, _ in timed[position + 1 :] if other in time.tied_with]
        if not covered.issuperset(slower):
            lines.append(f"{lead}{name} cannot be told apart from {_listed(slower)}.")
            covered.update(slower)
    return lines


def _without_profiler(
    timed: Sequence[tuple[str, StepTime]], unprofiled: Sequence[tuple[str, StepTime]]
) -> list[str | Text]:
    if len(unprofiled) < 2:
        return []
    ordered = sorted(unprofiled, key=lambda pair: pair[1].mean_ns)
    line = _ties(ordered, "Without the profiler, ")[0]
    best, time = ordered[0]
    if timed[0][0] in (best, *time.tied_with):
        return [line]
    return [Text(f"{line} Profiling slows the host, and here it has changed the order.", "caution")]


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def ranking_csv(ranking: Ranking) -> str:
    records = [_record(row) for row in ranking.variants]
    return to_csv(list(records[0]), records)


def _record(row: RankedVariant) -> Record:
    record: dict[str, str | float | None] = {"variant": row.name, "launches": len(row.launches)}
    for name, time in (("step", row.step), ("unprofiled_step", row.unprofiled_step)):
        low, high = (time.interval_ns if time else None) or (None, None)
        record[f"{name}_ns"] = time.mean_ns if time else None
        record |= {f"{name}_low_ns": low, f"{name}_high_ns": high}
    return record | {
        "exposed_ns": row.exposed_ns,
        "peak_memory_bytes": row.peak_memory_bytes,
        "tied_with": " ".join(row.step.tied_with) if row.step else None,
        "git_commit": row.git_commit,
        "failure": row.failure,
    }
