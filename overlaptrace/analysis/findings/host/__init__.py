"""Findings about a device that waits for its host."""
