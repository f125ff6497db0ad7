"""The changes that `predict` offers, each a preset over the four edits of a `Draft`."""
