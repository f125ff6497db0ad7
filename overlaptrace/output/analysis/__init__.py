"""The results of `analyze`, `explain` and `predict`, laid out for reading."""
