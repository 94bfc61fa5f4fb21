"""Holds the parts that suit any kernel on any architecture."""
