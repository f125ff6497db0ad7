"""The checks that a verdict is made of, and the reasons to give none."""
