"""Checks, on a machine with a GPU, what the tests cannot. See docs/gpu-check.md."""
