"""A trace written for other tools."""
