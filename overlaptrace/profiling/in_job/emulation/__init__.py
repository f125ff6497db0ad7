"""Makes one process a rank of a larger job, whose other ranks and links are not there."""
