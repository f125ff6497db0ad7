"""The result of `predict`, laid out to fit one screen, and as CSV."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from overlaptrace.model.prediction import PathItem, Prediction, describe_gain
from overlaptrace.output.analysis import by_kind, source_text, step_name
from overlaptrace.output.data import link_cell, to_csv
from overlaptrace.output.document import Block, Bullets, Document, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent, shorten
from overlaptrace.tables.kernel_names import short_name

_ITEMS = 8
_ITEMS_AFTER_A_CHANGE = 5
_RANKS = 4
_WIDTH = 34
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
        blocks += [Text(f"With {' '.join(prediction.changes)}"), *_answer(prediction)]
    blocks += _scaling(prediction)
    blocks.append(_fit(prediction))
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
    elif prediction.source.device != "cpu":
        blocks.append(Text("No prediction has been checked against a rerun on GPUs.", "quiet"))
    return blocks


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


def _answer(prediction: Prediction) -> list[Block]:
    before, after = prediction.base_step_ns, prediction.predicted_step_ns
    gain = describe_gain(prediction.gain_ns, prediction.gain_range_ns, prediction.gain_is_bound)
    change = percent(100 * (after / before - 1), signed=True, decimals=1)
    step = f"Predicted step{' without the profiler' * _is_unprofiled(prediction)}"
    text = f"{step}: {duration(before)} → {duration(after)} ({change}). It {gain}."
    blocks: list[Block] = [Text(text, "strong")]
    if prediction.gain_is_bound:
        blocks.append(Text("That is a bound: the real change may be smaller.", "caution"))
    return blocks


def _is_unprofiled(prediction: Prediction) -> bool:
    return prediction.base_step_ns != prediction.replayed_step_ns


def _scaling(prediction: Prediction) -> list[Block]:
    rows = [
        (
            str(each.world_size),
            duration(each.step_ns),
            " to ".join(dict.fromkeys(map(duration, each.step_range_ns))),
            percent(each.efficiency_pct, decimals=0),
        )
        for each in prediction.scaling
    ]
    return [Table(["Ranks", "Step", "Range", "Efficiency"], rows, text_columns=0)] if rows else []


def _fit(prediction: Prediction) -> Text:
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
    blocks: list[Block] = [Text(f"By kind: {_by_kind(path)}.")]
    if prediction.ranks > 1:
        ranks = _shares(path, "rank")
        shown = ranks if every_row else ranks[:_RANKS]
        words = [f"rank {rank} {percent(share, decimals=0)}" for rank, share in shown]
        if rest := ranks[len(shown) :]:
            share = percent(sum(share for _, share in rest), decimals=0)
            words.append(f"{count_of(len(rest), 'other')} {share}")
        blocks.append(Text(f"By rank: {', '.join(words)}."))
    items = _over_ranks(path)
    most = None if every_row else _ITEMS_AFTER_A_CHANGE if prediction.changes else _ITEMS

    def words_of(text: str | None) -> str:
        return "-" if text is None else text if every_row else shorten(text, _WIDTH)

    columns = {
        "Kind": [own[0].kind for own in items[:most]],
        "Name": [words_of(own[0].name and short_name(own[0].name)) for own in items[:most]],
        "Label or range": [words_of(own[0].label) for own in items[:most]],
        "Most on": [f"rank {own[0].rank}" for own in items[:most]],
        "Time": [duration(sum(item.time_ns for item in own)) for own in items[:most]],
        "Share": [percent(sum(item.share_pct for item in own), decimals=0) for own in items[:most]],
    }
    needless = {"Most on"} if prediction.ranks == 1 else set()
    kept = {key: own for key, own in columns.items() if key not in needless and set(own) != {"-"}}
    rows = list(zip(*kept.values(), strict=True))
    blocks.append(Table(list(kept), rows, text_columns=len(kept) - 2, clip=not every_row))
    if more := items[len(rows) :]:
        share = percent(sum(item.share_pct for own in more for item in own), decimals=0)
        blocks.append(Text(f"{share} more in {count_of(len(more), 'row')} (--all).", "quiet"))
    return blocks


def _over_ranks(path: Sequence[PathItem]) -> list[list[PathItem]]:
    """Like items of all ranks, largest first."""
    groups = grouped(
        path, lambda item: (item.kind, item.name and short_name(item.name), item.label)
    )
    return sorted(groups.values(), key=lambda own: -sum(item.time_ns for item in own))
