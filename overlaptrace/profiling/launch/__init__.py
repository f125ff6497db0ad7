"""One launch of a command: its processes, their reports, and their place in the run folder."""
