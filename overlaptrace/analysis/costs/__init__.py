"""What a trace shows of the costs that a replay needs: overlap, the profiler and the link."""
