"""Runs cases in worker processes, within a time budget, and saves each result."""
