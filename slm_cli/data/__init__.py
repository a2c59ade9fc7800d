"""Sources to documents to token shards to batches. No torch."""
