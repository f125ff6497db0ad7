"""The steps of a process: marked, found from what repeats, or those of a server."""
