"""What `--brief` prints: the top of a result, and the command to run next."""
