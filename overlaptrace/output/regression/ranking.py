"""The ranking of an experiment's variants, for people and as CSV."""

from collections.abc import Sequence

from overlaptrace.model.ranking import RankedVariant, Ranking, State, StepTime
from overlaptrace.output.regression.comparison import comparison_document
from overlaptrace.output.render.data import Record, to_csv
from overlaptrace.output.render.document import Bullets, Document, Heading, Table, Text, Tone
from overlaptrace.support.text import MISSING, duration, percent, size

_HEADERS = [
    "Variant",
    "State",
    "Launches",
    "Step",
    "Slower by",
    "Without profiler",
    "Exposed",
    "Peak memory",
]
_TONES: dict[State, Tone] = {
    "fastest": "good",
    "tied": "good",
    "undecided": "caution",
    "slower": "plain",
    "not judged": "caution",
    "damaged": "bad",
    "failed": "bad",
}


def ranking_document(ranking: Ranking) -> Document:
    return [
        *(comparison_document(ranking.comparison) if ranking.comparison else []),
        Heading("Variants by step time"),
        ranking_table(ranking),
        Text(ranking_basis(ranking), "quiet"),
        Bullets(ranking_lines(ranking)),
    ]


def ranking_table(ranking: Ranking) -> Table:
    return Table(_HEADERS, list(map(_cells, ranking.variants)), text_columns=2)


def ranking_basis(ranking: Ranking) -> str:
    timed = [row.step for row in ranking.variants if row.step]
    intervals = ", with 95 % intervals" * any(time.interval_ns for time in timed)
    states = (
        f" State and Slower by are the gate's, against {ranking.variants[0].name}, "
        "after any drift that it takes out."
    )
    return f"Means over launches{intervals}." + states * (len(timed) > 1)


def ranking_lines(ranking: Ranking) -> list[Text]:
    """The outcome, and then the reasons for single variants."""
    rows = ranking.variants
    lines = [Text(_outcome(rows)), *_without_profiler(rows)]
    for row in rows:
        if row.reason:
            lines.append(Text(f"{row.name}: {row.reason}", "caution"))
        elif row.failure:
            lead = f"{row.name} failed: " * (row.state == "failed")
            lines.append(Text(lead + row.failure, "bad"))
    return lines


def _cells(row: RankedVariant) -> list[str | Text]:
    state = Text(row.state, _TONES[row.state])
    if row.step is None:
        return [row.name, state, *[""] * (len(_HEADERS) - 2)]
    return [
        row.name,
        state,
        str(len(row.launches)),
        _time(row.step),
        "" if row.slower_pct is None else percent(row.slower_pct, decimals=1),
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


def _outcome(rows: Sequence[RankedVariant]) -> str:
    first, *others = rows
    if first.step is None:
        return "No variant can be ranked."
    if not any(row.step for row in others):
        return f"{first.name} is the only variant that can be ranked."
    if first.state == "fastest":
        return f"{first.name} is the fastest: the gate finds every other step longer."
    tied = [row.name for row in others if row.state == "tied"]
    unsettled = [row.name for row in others if row.state in ("undecided", "not judged")]
    sentences = (
        [f"{', '.join([first.name, *tied[:-1]])} and {tied[-1]} tie for the fastest."]
        if tied
        else []
    )
    if unsettled:
        sentences.append(f"{first.name} cannot be told apart from {_listed(unsettled)}.")
    return " ".join(sentences)


def _without_profiler(rows: Sequence[RankedVariant]) -> list[Text]:
    times = {row.name: row.unprofiled_step for row in rows if row.unprofiled_step}
    if len(times) < 2 or not any(time.interval_ns for time in times.values()):
        return []
    best = min(times, key=lambda name: times[name].mean_ns)
    tied = times[best].tied_with
    outcome = f"cannot be told apart from {_listed(tied)}" if tied else "is the fastest"
    line = f"Without the profiler, {best} {outcome}."
    if rows[0].name in (best, *tied) or rows[0].name not in times:
        return [Text(line)]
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
        "state": row.state,
    }
