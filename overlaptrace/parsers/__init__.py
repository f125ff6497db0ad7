"""One file in, the raw events of each of its processes out."""
