"""How much communication is exposed, why, and whether a change made it worse."""

from contextlib import suppress

# The names in __init__.pyi are imported on first use, so commands start without polars or torch.
with suppress(ModuleNotFoundError):  # profiling/in_job must load where only torch is installed.
    from lazy_loader import attach_stub

    __getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
