"""Patterns that have a known remedy, each with the change of the graph that would apply it."""
