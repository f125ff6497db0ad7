"""Measures the drift between launches' machines, and takes it out."""
