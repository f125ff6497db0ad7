"""What is loaded into the processes of a profiled job.

The job's environment need not have overlaptrace, so this package is also loaded on its own, under
another name. It uses only the standard library, torch and relative imports. It runs on
Python 3.10.
"""
