"""What differs between a base and a candidate."""
