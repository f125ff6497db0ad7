"""Decisions over an experiment's variants: their ranking, and when to stop."""
