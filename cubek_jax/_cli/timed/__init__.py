"""Times, counts and reports the benchmark's cases."""
