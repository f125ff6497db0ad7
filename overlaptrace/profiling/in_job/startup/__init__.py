"""Files that another Python runs by path. They use the standard library only."""
