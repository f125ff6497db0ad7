"""What `run` and `list` add to a capture: finding a workload, and running its ranks."""
