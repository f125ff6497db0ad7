"""Scans and repairs JSON in Chrome's trace format, whichever profiler wrote it."""
