"""The gate as an assertion, for pytest and other test runners."""

from typing import Any

from overlaptrace.api import gate
from overlaptrace.model.comparison import GateResult
from overlaptrace.output.regression.changes import rise_lines
from overlaptrace.output.regression.verdict import check_line, context_lines
from overlaptrace.support.text import printable

__all__ = ["assert_no_regression"]


def assert_no_regression(base: Any, candidate: Any, **options: Any) -> GateResult:
    """Raises AssertionError wherever `overlaptrace gate` would exit 1 or 3.

    The arguments are those of `overlaptrace.gate`; `on_inconclusive="pass"` lets an inconclusive
    result through. Input that cannot be judged raises InputError.
    """
    __tracebackhide__ = True
    result = gate(base, candidate, **options)
    if result.exit_code:
        lines = [
            f"{result.verdict}: {result.message}",
            *map(check_line, result.checks),
            *rise_lines(result),
            *context_lines(result),
        ]
        raise AssertionError("\n".join(map(printable, lines)))
    return result
