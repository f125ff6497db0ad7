"""A process's rows: what ran on which stream, and what kind of work it is."""
