"""Cross-entropy on Hopper."""
