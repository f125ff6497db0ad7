"""Ways to map work over processes and machines."""
