"""What to do about a verdict. The terminal and the gate's page both say it."""

from overlaptrace.model.comparison import Check, GateResult, Metric
from overlaptrace.regression.checks.overruns import base_breaks_it
from overlaptrace.regression.checks.wording import pair_text
from overlaptrace.support.text import count_of

_SETTINGS: dict[Metric, str] = {
    "overlap_pct": "lower min_overlap",
    "exposed_ns": "raise max_exposed",
    "comm_bytes": "raise max_bytes",
    "calls": "raise max_calls",
}
_NEW_BASE = "If the change is meant, make this run the new base."


def next_steps(result: GateResult) -> list[str]:
    """Empty for a pass."""
    deciding = [check for check in result.checks if check.outcome == result.verdict]
    if result.verdict == "inconclusive":
        if not (needed := max((check.launches_needed or 0 for check in deciding), default=0)):
            return ["Settle the doubt that is named above, and run the gate again."]
        return [
            f"Record about {count_of(needed, 'launch')} a side with --repeats, and run the gate "
            "again. overlaptrace calibrate RUN prints tolerances that suit this machine's noise."
        ]
    if result.verdict != "regression":
        return []
    budgets = [check for check in deciding if check.name == "budget"]
    steps = list(map(_for_budget, budgets))
    if len(budgets) < len(deciding):
        is_fixed = any(check.budget != check.base for check in budgets)
        meant = f"{_NEW_BASE[:-1]}; that mends no fixed budget." if is_fixed else _NEW_BASE
        steps.append(f"Undo or fix what made the run worse than its base. {meant}")
    return steps


def _for_budget(check: Check) -> str:
    broken = f'"{check.title}" is broken'
    if check.metric == "order":
        return f"{broken}. Put the call that is named above back in its place. {_NEW_BASE}"
    value, limit = pair_text(check.metric, check.candidate, check.budget)
    cause = f": {check.cause}" if check.cause else ""
    said = f"{broken}, at {value} against {limit}{cause}."
    if check.budget == check.base:
        return f"{said} Undo that. {_NEW_BASE}"
    setting = _SETTINGS[check.metric]
    if base_breaks_it(check):
        return f"{said} The base breaks it too. Reduce that, or {setting}."
    return f"{said} Undo that or, if it is meant, {setting}."
