"""Accounts for events that had to be left out."""

from collections.abc import Mapping, Sequence

from overlaptrace.model.settings import Rule
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.text import count_of
from overlaptrace.tables.rows.classifier import classify_names


def dropped_warnings(
    names: Mapping[str, int], reason: str, rules: Sequence[Rule]
) -> list[TraceWarning]:
    """`names` counts the dropped events by name; an empty name could have been anything."""
    if not names:
        return []
    message = f"dropped {count_of(sum(names.values()), 'event')} {reason}."
    warnings = [TraceWarning(Code.DROPPED_EVENTS, message)]
    communication = sum(
        names[name]
        for name, found in zip(names, classify_names(list(names), rules), strict=True)
        if not name or name.startswith(("comm:", "emulated:", "gloo:")) or found.kind == "comm"
    )
    if communication:
        message = (
            f"{communication:,} of the events dropped {reason} may have been communication, so "
            "exposed time may be understated."
        )
        warnings.append(TraceWarning(Code.DROPPED_COMMUNICATION, message))
    return warnings
