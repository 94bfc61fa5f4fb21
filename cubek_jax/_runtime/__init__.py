"""Every primitive is planned, batched, sharded, lowered and run by this package."""
