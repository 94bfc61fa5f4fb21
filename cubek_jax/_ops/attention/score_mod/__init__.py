"""Splits a `score_mod` into vectors that XLA computes, and steps that a kernel runs."""
