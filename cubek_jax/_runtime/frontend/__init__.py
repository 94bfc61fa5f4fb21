"""Checks, converts and jits the public functions' arguments before a primitive is bound."""
