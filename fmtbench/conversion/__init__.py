"""Plan shards, write them in parallel, publish."""
