"""Helpers that know nothing of traces: errors, text, files and lookups."""
