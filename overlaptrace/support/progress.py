"""Lets long work report its progress without knowing who, if anyone, shows it."""

from collections.abc import Callable
from contextvars import ContextVar

# Called with the bytes of input done and in all; equal values mean that the work is over.
Listener = Callable[[int, int], None]

listener: ContextVar[Listener] = ContextVar("listener", default=lambda done, total: None)
