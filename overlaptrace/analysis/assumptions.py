"""Says what a replay takes for granted."""

import polars as pl

from overlaptrace.analysis.graph.simulation import Outcome, Simulation
from overlaptrace.support.text import count_of, duration, percent

_NOTABLE_UNEXPLAINED_PCT = 3
# Shares of a gain, and of the step, below which a doubt is not worth a sentence.
_OF_THE_GAIN, _OF_THE_STEP = 0.02, 0.001


def of_change(simulation: Simulation, outcome: Outcome) -> list[str]:
    """The change's own assumptions, and those about costs that matter to its gain."""
    least = max(_OF_THE_GAIN * abs(outcome.gain_ns), _OF_THE_STEP * simulation.base_step_ns)
    matters = {name for name, size in outcome.doubts.items() if size > least}
    found, slowdown, profiler = list(outcome.assumptions), simulation.slowdown, simulation.profiler
    if "slowdown" in matters:
        low, high = slowdown.factor_range
        found.append(
            f"Compute takes {slowdown.factor:.2f} times as long beside communication "
            f"({low:.2f} to {high:.2f} in the range), "
            + (
                "as measured on like kernels in this trace."
                if slowdown.is_measured
                else "which is assumed: too little work here runs both alone and overlapped."
            )
        )
    if "profiler" in matters and profiler.unprofiled_step_ns is None:
        allowed = "The gain leaves out half, and its" if outcome.spares_the_profiler else "The"
        found.append(
            f"The gain depends on the host, which the profiler slowed by up to "
            f"{duration(profiler.range_ns[1])} an event. {allowed} range allows for that. Give "
            "--unprofiled-step to take it out."
        )
    return found


def of_trace(simulation: Simulation, changed: bool) -> list[str]:
    """What holds for any change to this trace."""
    graph, fit, found = simulation.graph, simulation.fit, _of_the_profiler(simulation)
    calls = graph.matching.calls.filter(pl.col("unmatched") != "signal")
    if not calls.is_empty():
        missing = (calls["unmatched"] == "ranks").all()
        found.append(
            f"{count_of(calls.height, 'call')} of {graph.matching.calls.height:,} "
            f"{'involve ranks that were not recorded' if missing else 'could not be matched'}. "
            "Their transfer time includes waiting, and the other ranks are taken to change alike."
        )
    if fit.inferred_waits and changed:
        found.append(
            f"{fit.inferred_waits:,} waits between streams were inferred from timing. The range "
            "runs from only those that delayed something to all that timing allows."
        )
    if fit.unexplained_pct >= _NOTABLE_UNEXPLAINED_PCT:
        found.append(
            f"Stalls with no known cause are {percent(fit.unexplained_pct, decimals=0)} of the "
            "step. The replay leaves out those of the device, and keeps the host's as its own time."
        )
    return found


def _of_the_profiler(simulation: Simulation) -> list[str]:
    cost, overhead = simulation.profiler, simulation.graph.source.overhead
    if cost.unprofiled_step_ns is None:
        if overhead is None or not overhead.unprofiled_step_ns:
            return []
        return [
            f"`record` timed host steps of {duration(overhead.profiled_step_ns)} with the profiler "
            f"and {duration(overhead.unprofiled_step_ns)} without. They cannot both be of these "
            "steps, so its time without the profiler is not used."
        ]
    rest = simulation.base.step_ns - cost.unprofiled_step_ns
    text = f"The profiler is taken to cost the host {duration(cost.event_ns)} an event."
    if saved := 1 - simulation.own_work_factor:
        text += (
            f" Compute and the host are also cut by {percent(100 * saved, decimals=0)}, as "
            "emulated transfers keep their time."
        )
    if rest > 10 * _OF_THE_STEP * cost.unprofiled_step_ns:
        text += (
            f" That leaves the step {duration(rest)} too long, which comes off all its parts alike."
        )
    elif -rest > 10 * _OF_THE_STEP * cost.unprofiled_step_ns:
        text += f" The step was {duration(-rest)} longer without it, and no change removes that."
    return [text]
