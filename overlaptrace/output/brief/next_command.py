"""Chooses the command to run after a result. It must run as it stands, on the same input."""

import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from overlaptrace.model.comparison import Comparison, GateResult
from overlaptrace.model.explanation import Explanation
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.ranking import Ranking
from overlaptrace.model.results import Analysis
from overlaptrace.output.analysis.prediction import time_by_kind
from overlaptrace.output.regression.next_step import next_steps
from overlaptrace.regression.calibration import FEWEST_MEASURED
from overlaptrace.runs.saved_result import is_saved_result
from overlaptrace.support.text import shell_path
from overlaptrace.tables.rows.kernel_names import short_name

Result: TypeAlias = Analysis | Explanation | Prediction | GateResult | Comparison | Ranking

_LONGEST_COMMAND = 4_000
_NOTABLE_GAIN = 0.01
_VERDICTS = ("regression", "inconclusive", None, "pass")
_PROVE = (
    "change the job, record it again, and prove the gain with "
    "`overlaptrace gate BEFORE AFTER --brief`"
)


@dataclass(frozen=True)
class Invocation:
    """What the command was given, as far as the next one needs it."""

    sides: Sequence[Sequence[Path]]
    """The paths of each run, in the result's order."""
    reading: Sequence[str] = ()
    """The flags that steer reading, with their values."""
    unprofiled_step: Sequence[str] = ()
    skip_steps: int | None = None
    can_be_replayed: bool = True


class Next(NamedTuple):
    reason: str
    command: str


def next_command(result: Result, given: Invocation) -> Next:
    match result:
        case Analysis():
            return _look_into(given.sides[0], given)
        case Explanation():
            return _after_explain(result, given)
        case Prediction():
            return _after_predict(result, given)
        case GateResult():
            return _after_verdict(result, given.sides[1], given)
        case Comparison():
            worst = worst_first(result.candidates)[0]
            paths = given.sides[1 + result.candidates.index(worst)]
            return _after_verdict(worst, paths, given)
    return _look_into(given.sides[0], given, "The first variant had the shortest step.")


def worst_first(results: Sequence[GateResult]) -> list[GateResult]:
    """By verdict. Of those that pass, the one with the shortest step leads."""

    def place(result: GateResult) -> tuple[int, float]:
        step_ns = result.candidate.typical.step_ns
        return _VERDICTS.index(result.verdict), step_ns if result.verdict == "pass" else -step_ns

    return sorted(results, key=place)


def _look_into(paths: Sequence[Path], given: Invocation, lead: str = "") -> Next:
    if len(paths) == 1 and is_saved_result(paths[0]):
        reason = (
            "Findings need the traces, which a saved result lacks. The command shows what it holds."
        )
        return Next(f"{lead} {reason}".lstrip(), _command("analyze", paths, given))
    reason = "The command finds what to change in that run, and what each fix would gain."
    return Next(f"{lead} {reason}".lstrip(), _command("explain", paths, given, "--brief"))


def _after_explain(explanation: Explanation, given: Invocation) -> Next:
    paths = given.sides[0]
    findings = [each for own in explanation.kinds or [explanation] for each in own.findings]
    findings = [each for each in findings if each.limit is None]
    if tried := next((each for each in findings if each.change), None):
        reason = (
            f"The command replays the remedy for {tried.code}, and shows what limits the step then."
        )
        return Next(reason, _command("predict", paths, given, *tried.change, "--brief"))
    lead = f"No remedy can be replayed: {_PROVE}." if findings else "No known fix would gain much."
    if given.can_be_replayed:
        reason = f"{lead} The command shows the critical path, which is what limits the step."
        return Next(reason, _command("predict", paths, given, "--brief"))
    reason = f"{lead} The trace cannot be replayed, so the command shows every table instead."
    return Next(reason, _command("explain", paths, given, "--all"))


def _after_predict(prediction: Prediction, given: Invocation) -> Next:
    """Ends in a table, so that whoever follows one brief after another comes to a stop."""
    paths, every = given.sides[0], prediction.kinds or [prediction]
    lead = "No change was tried."
    if any(own.gain_ns > _NOTABLE_GAIN * own.base_step_ns for own in every):
        lead = f"The gain is only predicted: {_PROVE}."
    elif prediction.scaling or prediction.gain_ns < -_NOTABLE_GAIN * prediction.base_step_ns:
        lead = "The step gets no shorter."
    else:
        lead = "That gains little." if prediction.changes else lead
        kind, change = _what_if(prediction)
        if change and not any(own.startswith(f"{change[0]} ") for own in prediction.changes):
            reason = f"{lead} The command asks what less {kind} time, which limits the step, gains."
            return Next(reason, _command("predict", paths, given, *change, "--brief"))
    by = "source" if prediction.source.stacks else "label"
    reason = f"{lead} The command shows the remedies, and where communication is exposed."
    return Next(reason, _command("explain", paths, given, "--by", by))


def _what_if(prediction: Prediction) -> tuple[str, list[str]]:
    """The kind of work that holds most of the critical path, and flags that halve it."""
    path = prediction.predicted_critical_path or prediction.critical_path
    times = time_by_kind([item for item in path if item.kind != "latency"])
    kind = times.most_common(1)[0][0] if times else ""
    if kind in ("transfer", "host", ""):
        return kind, {"transfer": ["--link", "2x"], "host": ["--host", "2x"]}.get(kind, [])
    name = short_name(next(item.name or "" for item in path if item.kind == kind))
    is_selector = name[:1].isalnum() and name.isprintable() and not {"&", "|"} & set(name)
    return kind, ["--scale", f"kernel:{name if is_selector else '*'}=0.5"]


def _after_verdict(result: GateResult, candidate: Sequence[Path], given: Invocation) -> Next:
    lead = " ".join(next_steps(result))
    if result.verdict != "pass" and _is_shorter(result):
        lead = f"The step is shorter, but another check did not pass. {lead}"
    if result.verdict is None:
        lead = "Remove the fault that the message names, and compare again."
    elif result.verdict == "pass":
        lead = _what_a_pass_proves(result)
    elif (
        result.verdict == "inconclusive"
        and result.base.launches >= FEWEST_MEASURED
        and result.base.typical.comm_ns
    ):
        skipped = [] if given.skip_steps is None else ["--skip-steps", str(given.skip_steps)]
        command = _command("calibrate", given.sides[0], given, *skipped, "--format", "json")
        return Next(f"{lead} The command measures the base's noise.", command)
    return _look_into(candidate, given, lead)


def _is_shorter(result: GateResult) -> bool:
    return any(check.name == "step_time" and check.improved for check in result.checks)


def _what_a_pass_proves(result: GateResult) -> str:
    if _is_shorter(result):
        return "The step is shorter, by more than tolerance, noise and drift."
    if all(check.outcome == "skipped" for check in result.checks if check.name == "step_time"):
        return "The step time was not judged, so no gain is proven."
    return (
        "Nothing is shown to be worse, but no gain in step time is proven. That takes a gain above "
        "--step-time-tolerance, and enough launches a side, from `record --repeats`."
    )


def _command(name: str, paths: Sequence[Path], given: Invocation, *flags: str) -> str:
    times = given.unprofiled_step if name in ("explain", "predict") else ()
    words = [*given.reading, *(word for time in times for word in ("--unprofiled-step", time))]
    line = shlex.join(["overlaptrace", name, *map(shell_path, paths), *words, *flags])
    if len(json.dumps(line)) <= _LONGEST_COMMAND:
        return line
    # Such as a path for each of thousands of ranks. It may be neither cut nor printed whole.
    descriptor, script = tempfile.mkstemp(prefix="overlaptrace-next-", suffix=".sh")
    with os.fdopen(descriptor, "wb") as file:
        file.write(os.fsencode(f"exec {line}\n"))
    return shlex.join(["sh", script])
