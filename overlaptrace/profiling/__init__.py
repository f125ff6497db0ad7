"""Runs jobs under torch.profiler or Nsight Systems, and writes run folders."""
