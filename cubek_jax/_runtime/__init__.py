"""What every primitive shares: planning a call, batching, sharding, lowering and executors."""
