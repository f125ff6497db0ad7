"""The changes that a replay can try. Each is a small value that edits a `Draft`."""
