"""Cuts a result down to a brief. It keeps the result's own keys and values, only fewer of them."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from overlaptrace.model.comparison import Comparison, GateResult
from overlaptrace.model.explanation import Explanation
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.ranking import Ranking
from overlaptrace.model.results import Analysis, Source
from overlaptrace.model.warnings import Code, TraceWarning, one_of_each_kind
from overlaptrace.output.analysis.prediction import caveats
from overlaptrace.output.brief.next_command import Invocation, Result, next_command, worst_first
from overlaptrace.output.render.data import to_json
from overlaptrace.support.text import clipped, duration

MOST_BYTES = 15_000
# The share of each list's rows, and the bytes of one text. The first that fits is taken.
_LEVELS = ((1, 1500), (1, 600), (0.6, 400), (0.3, 200), (0.1, 60))
_NOTABLE_OVERHEAD = 1.02
_PROFILER_COST = "profiler_cost"
_FIRST_WARNINGS = (
    Code.NOT_REPLAYED,
    Code.EMULATED_RANKS,
    Code.EMULATED_LINK,
    Code.CPU_RUN,
    _PROFILER_COST,
)

_Keys = dict[str, Any]
"""Those of a struct to keep. Each has its own `_Keys`, `_Rows` for a list, or None for all."""


@dataclass(frozen=True)
class _Rows:
    most: int
    keys: _Keys | None = None
    shrinks: bool = True


def _keys(names: str = "", **parts: _Keys | _Rows) -> _Keys:
    return dict.fromkeys(names.split()) | parts


_SOURCE = _keys(
    "name device world_size step_marker step_kind link",
    emulation=_keys("world_size rank", links=_Rows(3)),
    overhead=_keys("profiled_step_ns unprofiled_step_ns"),
)
_KIND = _keys("step_kind")
_SUMMARY = _keys("launches ranks steps typical budget worst_rank worst_rank_overlap_pct")
_STEP = _keys(typical=_keys("step_ns exposed_ns overlap_pct"))
_GAIN = "gain_range_ns gain_is_bound"
_FINDING = _keys(
    f"code message remedy candidate predicted_gain_ns {_GAIN} limit axis module source change",
    ranks=_Rows(8),
    evidence=_Rows(1, _keys("launch rank step offset_ns", kernels=_Rows(1))),
    assumptions=_Rows(6),
)
_PATH = _Rows(5, _keys("kind name label rank time_ns share_pct"))
_SIDE = _keys("name launches ranks steps", **_STEP)
_CHECK = _keys(
    "name title metric outcome improved base candidate change change_pct interval tolerance "
    "budget cause launches_needed"
)
_MOVE = _keys(
    "base_ns candidate_ns change_ns overlap compute",
    candidate_collectives=_Rows(2),
    candidate_labels=_Rows(2),
)
_CANDIDATES = _Rows(
    6, _keys("verdict message", candidate=_SIDE, checks=_Rows(4, _CHECK), notes=_Rows(2))
)


def _kinds(keys: _Keys) -> _Rows:
    return _Rows(6, keys, shrinks=False)


_BRIEFS: dict[type, _Keys] = {
    Analysis: _keys(
        source=_SOURCE,
        summary=_SUMMARY,
        kernels=_Rows(3, _keys("name category time_ns")),
        idle=_Rows(3, _keys("range time_ns")),
        kinds=_kinds(_keys(source=_KIND, summary=_keys("steps", **_STEP))),
    ),
    Explanation: _keys(
        "rank_steps",
        source=_SOURCE,
        summary=_SUMMARY,
        findings=_Rows(3, _FINDING),
        exposed=_Rows(3, _keys("launch rank collective label cause exposed_ns module source")),
        kinds=_kinds(
            _keys(
                source=_KIND,
                summary=_keys("steps", **_STEP),
                findings=_Rows(
                    1, _keys(f"code message remedy candidate predicted_gain_ns {_GAIN}")
                ),
            )
        ),
    ),
    Prediction: _keys(
        f"ranks steps base_step_ns predicted_step_ns gain_ns {_GAIN} measured_step_ns",
        source=_SOURCE,
        changes=_Rows(12),
        fit=_keys("step_error_pct unexplained_pct"),
        scaling=_Rows(12, _keys("world_size step_ns step_range_ns efficiency_pct")),
        assumptions=_Rows(12),
        critical_path=_PATH,
        predicted_critical_path=_PATH,
        kinds=_kinds(_keys(f"base_step_ns predicted_step_ns gain_ns {_GAIN}", source=_KIND)),
    ),
    GateResult: _keys(
        "verdict exit_code message basis",
        base=_SIDE,
        candidate=_SIDE,
        checks=_Rows(10, _CHECK),
        moves=_Rows(3, _MOVE),
        by_part=_Rows(4, _keys("part change_ns name rank"), shrinks=False),
        notes=_Rows(4),
        kinds=_kinds(_keys("verdict", candidate=_keys(source=_KIND, **_STEP), base=_STEP)),
    ),
    Comparison: _keys(base=_SIDE, candidates=_CANDIDATES),
    Ranking: _keys(
        variants=_Rows(
            10, _keys("name state reason failure slower_pct", step=_keys("mean_ns interval_ns"))
        ),
        comparison=_keys(base=_SIDE, candidates=_CANDIDATES),
    ),
}
_WARNINGS = _Rows(50, _keys("code message"))


def brief_of(result: Result, invocation: Invocation, error: Struct | None = None) -> str:
    """JSON of under `MOST_BYTES`. `error` is one that came after the result was known."""
    step = next_command(result, invocation)
    keys = _keys("schema_version", **_BRIEFS[type(result)], warnings=_WARNINGS)
    warnings = one_of_each_kind([*result.warnings, *_doubts(result, invocation)])
    warnings.sort(key=lambda each: each.code not in _FIRST_WARNINGS)
    result = replace(_in_order(result), warnings=warnings)
    unshown = {
        key: len(rows)
        for key, rows in asdict(result).items()
        if key not in keys and isinstance(rows, list) and rows
    }
    for share, width in _LEVELS:
        cutter = _Cutter(share, width, Counter(unshown))
        brief = cutter.cut(result, keys)
        brief |= {"error": cutter.cut(error)} if error else {}
        brief["left_out"] = dict(cutter.left_out)
        brief["next"] = {"reason": clipped(step.reason, max(width, 600)), "command": step.command}
        if len(text := to_json(brief)) < MOST_BYTES:
            break
    return text


@dataclass(frozen=True)
class _Cutter:
    share: float
    width: int
    left_out: Counter[str] = field(default_factory=Counter)
    """How many rows each list has lost, by its dotted key."""

    def cut(self, value: Any, keys: _Keys | _Rows | None = None, path: str = "") -> Any:
        if isinstance(value, str):
            return clipped(value, self.width)
        if isinstance(keys, _Rows):
            kept = value[: ceil(keys.most * (self.share if keys.shrinks else 1))]
            self.left_out.update({path: len(value) - len(kept)} if len(kept) < len(value) else {})
            return [self.cut(row, keys.keys, path) for row in kept]
        if isinstance(value, Struct):
            return {
                key: self.cut(getattr(value, key), own, f"{path}.{key}".lstrip("."))
                for key, own in (keys or dict.fromkeys(value.__struct_fields__)).items()
            }
        if isinstance(value, list) and len(json.dumps(value)) > self.width:
            self.left_out[path] += len(value)  # Part of a change's flags would be another change.
            return None
        return to_builtins(value)


def _in_order(result: Any) -> Any:
    """What decides a verdict comes first, so that it is the last to be cut."""
    match result:
        case GateResult():
            checks = sorted(
                result.checks,
                key=lambda own: (
                    own.outcome != result.verdict or own.outcome == "pass",
                    own.name != "step_time",
                ),
            )
            moves = sorted(result.moves, key=lambda own: -abs(own.change_ns))
            return replace(result, checks=checks, moves=moves)
        case Comparison():
            return replace(result, candidates=list(map(_in_order, worst_first(result.candidates))))
        case Ranking():
            return replace(result, comparison=_in_order(result.comparison))
    return result


def _doubts(result: Result, invocation: Invocation) -> Iterator[TraceWarning]:
    """Limits of trust that the tables state in passing, and the full JSON leaves to its reader."""
    if isinstance(result, Ranking):
        return
    source = result.base.source if isinstance(result, GateResult | Comparison) else result.source
    if cost := _profiler_cost(source, bool(invocation.unprofiled_step)):
        yield TraceWarning(_PROFILER_COST, cost)
    if getattr(result, "findings", None) or getattr(result, "changes", None):
        yield from (TraceWarning("unchecked_on_gpus", each.text) for each in caveats(source))


def _profiler_cost(source: Source, is_given: bool) -> str | None:
    own = source.overhead
    if own and own.profiled_step_ns and own.unprofiled_step_ns:
        if own.profiled_step_ns < _NOTABLE_OVERHEAD * own.unprofiled_step_ns:
            return None
        return (
            f"measured times include the profiler's cost: the host's step took "
            f"{duration(own.profiled_step_ns)} with it and {duration(own.unprofiled_step_ns)} "
            "without."
        )
    if is_given:
        return None
    return (
        "measured times include the profiler's cost to the host, which is unknown. Time a step "
        "without it, and give that to explain and predict as --unprofiled-step."
    )
