"""Across ranks: groups, matched collectives and one clock for the job."""
