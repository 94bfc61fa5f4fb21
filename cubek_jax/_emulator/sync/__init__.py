"""This package tracks how barriers, fences and waits order threads and asynchronous work."""
