"""How much communication is exposed, why, and whether a change made it worse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from overlaptrace.api import analyze, compare, explain, gate, load, load_graph, predict
    from overlaptrace.model.comparison import Comparison, GateResult
    from overlaptrace.model.explanation import Explanation
    from overlaptrace.model.prediction import Prediction
    from overlaptrace.model.results import Analysis
    from overlaptrace.model.trace import Trace
    from overlaptrace.profiling.capture import capture
    from overlaptrace.support.errors import InputError, JobError, OverlaptraceError

__all__ = [
    "Analysis",
    "Comparison",
    "Explanation",
    "GateResult",
    "InputError",
    "JobError",
    "OverlaptraceError",
    "Prediction",
    "Trace",
    "analyze",
    "capture",
    "compare",
    "explain",
    "gate",
    "load",
    "load_graph",
    "predict",
]

# Imported on first use, so that the command line starts without polars or torch.
_HOMES = {
    "api": ("analyze", "compare", "explain", "gate", "load", "load_graph", "predict"),
    "model.comparison": ("Comparison", "GateResult"),
    "support.errors": ("InputError", "JobError", "OverlaptraceError"),
    "model.explanation": ("Explanation",),
    "model.prediction": ("Prediction",),
    "model.results": ("Analysis",),
    "model.trace": ("Trace",),
    "profiling.capture": ("capture",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
