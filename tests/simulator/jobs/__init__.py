"""The host programs of common kinds of job, with the ranges that PyTorch 2.13 writes for them."""
