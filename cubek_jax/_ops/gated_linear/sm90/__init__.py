"""The gated linear unit on Hopper."""
