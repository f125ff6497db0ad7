"""What the tables know of the job itself: its axes of parallelism and the phases of a step."""
