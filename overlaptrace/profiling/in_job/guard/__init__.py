"""Keeps an emulated job, whose weights are wrong, from changing the user's checkpoints.

That a file is a checkpoint often shows too late: `open(path, "wb")` has emptied it before
`torch.save` is called, and rotation deletes by name. So every file that was there before the launch
is guarded. The job is told that all went well, and reads back what it wrote.
"""
