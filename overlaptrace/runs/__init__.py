"""Which files make up a job: run folders, finding files, and placing ranks."""
