"""Builds the graph: a part for each rank, in its worker, and then the whole."""
