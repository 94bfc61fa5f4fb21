"""Runs a call on each device of a mesh."""
