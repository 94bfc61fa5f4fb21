"""This package plans, batches, shards, lowers and runs every primitive."""
