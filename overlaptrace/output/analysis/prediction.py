"""The result of `predict`, laid out to fit one screen, and as CSV."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from overlaptrace.model.prediction import PathItem, Prediction, describe_gain
from overlaptrace.model.results import Source
from overlaptrace.output.analysis.figures import by_kind, source_text, step_name
from overlaptrace.output.render.data import link_cell, to_csv
from overlaptrace.output.render.document import Block, Bullets, Document, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_ITEMS = 8
_ITEMS_AFTER_A_CHANGE = 5
_RANKS = 4
_WIDTH = 34
_KINDS_IN_A_REASON = 2
_NOTABLE_SHARE = 0.005
_SUMMARY = ("measured_step_ns", "replayed_step_ns", "predicted_step_ns", "gain_ns")
_CSV_COLUMNS = (
    *("replay", *PathItem.__struct_fields__[:-1], *_SUMMARY),
    *("gain_low_ns", "gain_high_ns", "gain_is_bound", "link", "base_step_ns"),
)


def prediction_document(prediction: Prediction, every_row: bool = False) -> Document:
    if prediction.kinds:
        return by_kind(prediction.kinds, lambda own: prediction_document(own, every_row))
    blocks: list[Block] = [Text(_source(prediction))]
    if prediction.changes:
        blocks += [Text(f"With {' '.join(prediction.changes)}"), *answer(prediction)]
        blocks.append(Text(f"{reason_text(prediction)} {limit_text(prediction)}"))
    blocks += [scaling_table(prediction)] if prediction.scaling else []
    blocks.append(fit_text(prediction))
    if prediction.changes:
        blocks.append(Heading("Critical path after the change"))
        blocks.append(Text(f"It was: {_by_kind(prediction.critical_path)}.", "quiet"))
        blocks += _path(prediction, prediction.predicted_critical_path, every_row)
    else:
        blocks.append(Heading("Critical path of the typical step"))
        blocks += _path(prediction, prediction.critical_path, every_row)
    if prediction.copied_host_pct >= 0.5:
        share = percent(prediction.copied_host_pct, decimals=0)
        text = f"{share} of the unchanged path is host time copied from the trace."
        blocks.append(Text(f"{text} No change to the devices can shorten it.", "quiet"))
    if prediction.assumptions:
        blocks += [Heading("This assumes" if prediction.changes else "Notes")]
        blocks += [Bullets(prediction.assumptions)]
    if not prediction.changes:
        blocks.append(
            Text("To try a change, add --link 2x, --world-size 64 or --scale NAME=0.5.", "quiet")
        )
    else:
        blocks += caveats(prediction.source)
    return blocks


def caveats(source: Source) -> list[Text]:
    unchecked = Text("No prediction has been checked against a rerun on GPUs.", "quiet")
    return [] if source.device == "cpu" else [unchecked]


def prediction_csv(prediction: Prediction) -> str:
    """A line for each item of the critical paths, each with the figures of the whole, and one
    for each size."""
    columns = (*_CSV_COLUMNS, "world_size", "efficiency_pct", "step_kind")
    records = (
        each | {"step_kind": own.source.step_kind}
        for own in prediction.kinds or [prediction]
        for each in _records(own)
    )
    return to_csv(columns, records)


def _records(prediction: Prediction) -> list[dict[str, Any]]:
    low, high = prediction.gain_range_ns
    whole = {key: getattr(prediction, key) for key in (*_SUMMARY, "gain_is_bound", "base_step_ns")}
    whole |= {"gain_low_ns": low, "gain_high_ns": high, "link": link_cell(prediction.source)}
    paths = {"unchanged": prediction.critical_path, "predicted": prediction.predicted_critical_path}
    records = (
        {"replay": replay, **asdict(item), **whole}
        for replay, path in paths.items()
        for item in path
    )
    sizes = (
        whole
        | {
            "replay": "scaling",
            "world_size": each.world_size,
            "efficiency_pct": each.efficiency_pct,
            "predicted_step_ns": each.step_ns,
            "gain_ns": prediction.base_step_ns - each.step_ns,
            "gain_low_ns": prediction.base_step_ns - each.step_range_ns[1],
            "gain_high_ns": prediction.base_step_ns - each.step_range_ns[0],
        }
        for each in prediction.scaling
    )
    return [*records, *sizes]


def _source(prediction: Prediction) -> str:
    has_steps = prediction.source.step_marker or prediction.steps > 1
    steps = count_of(prediction.steps, step_name(prediction.source))
    steps = steps if has_steps else "no steps (see --step-marker)"
    return source_text(prediction.source, prediction.ranks, steps, prediction.launches)


def answer(prediction: Prediction) -> list[Text]:
    before, after = prediction.base_step_ns, prediction.predicted_step_ns
    gain = describe_gain(prediction.gain_ns, prediction.gain_range_ns, prediction.gain_is_bound)
    change = percent(100 * (after / before - 1), signed=True, decimals=1)
    step = f"Predicted step{' without the profiler' * _is_unprofiled(prediction)}"
    text = f"{step}: {duration(before)} → {duration(after)} ({change}). It {gain}."
    blocks = [Text(text, "strong")]
    if prediction.gain_is_bound:
        blocks.append(Text("That is a bound: the real change may be smaller.", "caution"))
    return blocks


def reason_text(prediction: Prediction) -> str:
    """The kinds of work whose time on the critical path changed most."""
    before, after = map(
        time_by_kind, (prediction.critical_path, prediction.predicted_critical_path)
    )
    saved = {kind: before[kind] - after[kind] for kind in before | after}
    least = _NOTABLE_SHARE * prediction.base_step_ns
    direction = -1 if prediction.gain_ns < 0 else 1
    notable = (kind for kind in saved if abs(saved[kind]) > least)
    largest = sorted(notable, key=lambda kind: -abs(saved[kind]))[:_KINDS_IN_A_REASON]
    kinds = sorted(largest, key=lambda kind: -direction * saved[kind])
    moves = [
        f"{kind} time {'goes ' * (kind == kinds[0])}from {_or_none(before[kind])} to "
        f"{_or_none(after[kind])}"
        for kind in kinds
    ]
    if not moves:
        return "The change leaves the critical path much as it was."
    return f"On the critical path, {', and '.join(moves)}."


def _or_none(time_ns: int) -> str:
    return duration(time_ns) if time_ns else "none"


def limit_text(prediction: Prediction) -> str:
    """The kind of work that holds most of the critical path after the change."""
    if not (path := prediction.predicted_critical_path):
        return ""
    kind, share = _shares(path, "kind")[0]
    is_same = any(was == kind for was, _ in _shares(prediction.critical_path, "kind")[:1])
    return (
        f"The step is {'still' if is_same else 'then'} limited by {kind} time, "
        f"with {percent(share, decimals=0)} of the path."
    )


def time_by_kind(path: Sequence[PathItem]) -> Counter[str]:
    totals = Counter[str]()
    for item in path:
        totals[item.kind] += item.time_ns
    return totals


def _is_unprofiled(prediction: Prediction) -> bool:
    return prediction.base_step_ns != prediction.replayed_step_ns


def scaling_table(prediction: Prediction) -> Table:
    rows = [
        (
            str(each.world_size),
            duration(each.step_ns),
            " to ".join(dict.fromkeys(map(duration, each.step_range_ns))),
            percent(each.efficiency_pct, decimals=0),
        )
        for each in prediction.scaling
    ]
    return Table(["Ranks", "Step", "Range", "Efficiency"], rows, text_columns=0)


def scaling_points(prediction: Prediction) -> list[dict[str, Any]]:
    """For a chart: each size's step and efficiency as (value, low, high), and its table row."""
    table, points = scaling_table(prediction), []
    for each, cells in zip(prediction.scaling, table.rows, strict=True):
        steps = (each.step_ns, *reversed(each.step_range_ns))
        efficiency = [each.efficiency_pct * each.step_ns / max(step, 1) for step in steps]
        spread = " to ".join(dict.fromkeys(percent(end, decimals=0) for end in efficiency[1:]))
        points.append(
            {
                "ranks": each.world_size,
                "step": [each.step_ns, *each.step_range_ns],
                "efficiency": efficiency,
                "facts": [*zip(table.headers[1:], cells[1:], strict=True), ("Its range", spread)],
            }
        )
    return points


def fit_text(prediction: Prediction) -> Text:
    fit = prediction.fit
    details = [
        f"worst step {percent(fit.worst_step_error_pct, signed=True)}" * (prediction.steps > 1),
        f"exposed time {percent(fit.exposed_error_pct, signed=True, decimals=1)}"
        * (fit.exposed_error_pct is not None),
        f"{percent(fit.unexplained_pct, decimals=1)} unexplained",
    ]
    text = (
        f"Unchanged, the step replays in {duration(prediction.replayed_step_ns)} against "
        f"{duration(prediction.measured_step_ns)} measured "
        f"({percent(fit.step_error_pct, signed=True)}; {', '.join(filter(None, details))})."
    )
    if _is_unprofiled(prediction) and not prediction.changes:
        text += f" Without the profiler it takes {duration(prediction.base_step_ns)}."
    return Text(text, "plain" if prediction.changes else "strong")


def _shares(path: Sequence[PathItem], field: str) -> list[tuple[object, float]]:
    totals = defaultdict[object, float](float)
    for item in path:
        totals[getattr(item, field)] += item.share_pct
    return sorted(totals.items(), key=lambda each: -each[1])


def _by_kind(path: Sequence[PathItem]) -> str:
    shares = _shares(path, "kind")
    return ", ".join(
        f"{kind} {percent(share, decimals=0)}" for kind, share in shares if share >= 0.5
    )


def _path(prediction: Prediction, path: Sequence[PathItem], every_row: bool) -> list[Block]:
    every = path_rows(path)
    rows = every if every_row else first_rows(every, bool(prediction.changes))
    blocks: list[Block] = [
        *path_summary(path, prediction.ranks, every_row),
        path_table(rows, prediction.ranks, whole_names=every_row),
    ]
    if more := every[len(rows) :]:
        blocks.append(Text(f"{rest_text(more)} (--all).", "quiet"))
    return blocks


def path_summary(path: Sequence[PathItem], ranks: int, every_rank: bool = False) -> list[Text]:
    lines = [Text(f"By kind: {_by_kind(path)}.")]
    if ranks > 1:
        shares = _shares(path, "rank")
        shown = shares if every_rank else shares[:_RANKS]
        words = [f"rank {rank} {percent(share, decimals=0)}" for rank, share in shown]
        if rest := shares[len(shown) :]:
            share = percent(sum(share for _, share in rest), decimals=0)
            words.append(f"{count_of(len(rest), 'other')} {share}")
        lines.append(Text(f"By rank: {', '.join(words)}."))
    return lines


def path_rows(path: Sequence[PathItem]) -> list[PathItem]:
    """Like items summed over ranks, largest first. Rank and place are those of the largest."""
    groups = grouped(
        path, lambda item: (item.kind, item.name and short_name(item.name), item.label)
    )
    rows = (
        replace(
            own[0],
            time_ns=sum(item.time_ns for item in own),
            share_pct=sum(item.share_pct for item in own),
        )
        for own in groups.values()
    )
    return sorted(rows, key=lambda row: -row.time_ns)


def first_rows(rows: Sequence[PathItem], after_a_change: bool = False) -> Sequence[PathItem]:
    return rows[: _ITEMS_AFTER_A_CHANGE if after_a_change else _ITEMS]


def path_table(rows: Sequence[PathItem], ranks: int, whole_names: bool) -> Table:
    def words_of(text: str | None) -> str:
        return "-" if text is None else text if whole_names else shorten(text, _WIDTH)

    columns = {
        "Kind": [row.kind for row in rows],
        "Name": [words_of(row.name and short_name(row.name)) for row in rows],
        "Label or range": [words_of(row.label) for row in rows],
        "Most on": [f"rank {row.rank}" for row in rows],
        "Time": [duration(row.time_ns) for row in rows],
        "Share": [percent(row.share_pct, decimals=0) for row in rows],
    }
    needless = {"Most on"} if ranks == 1 else set()
    kept = {key: own for key, own in columns.items() if key not in needless and set(own) != {"-"}}
    cells = list(zip(*kept.values(), strict=True))
    return Table(list(kept), cells, text_columns=len(kept) - 2, clip=not whole_names)


def rest_text(rows: Sequence[PathItem]) -> str:
    share = percent(sum(row.share_pct for row in rows), decimals=0)
    return f"{share} more in {count_of(len(rows), 'row')}"
