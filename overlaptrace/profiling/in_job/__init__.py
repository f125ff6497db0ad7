"""What is loaded into the processes of a profiled job."""
