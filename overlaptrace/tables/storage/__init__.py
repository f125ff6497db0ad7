"""Raw events kept as Parquet, and the cache that holds them."""
