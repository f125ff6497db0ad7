"""Variants of a command, from sweeps and commits, launched in turn."""
