"""What orders threads and asynchronous work: barriers, fences, waits and the clocks behind them."""
