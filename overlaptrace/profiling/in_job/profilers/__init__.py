"""torch.profiler and Nsight Systems behind one interface."""
