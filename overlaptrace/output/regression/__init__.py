"""Comparisons, verdicts, rankings and calibrations, laid out for reading."""
