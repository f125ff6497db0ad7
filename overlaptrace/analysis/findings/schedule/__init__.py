"""Findings about the order of work on one device."""
