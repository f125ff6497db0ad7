"""How long a collective takes on a link: a plain rate, a preset, or a file from nccl-tests."""
