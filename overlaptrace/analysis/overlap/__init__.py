"""One rank at a time: its figures, its step budget and the cost of overlap."""
