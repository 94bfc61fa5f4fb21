"""Elementwise programs: the one form of score functions, masks and matmul epilogues.

A `Program` is recorded from a jaxpr (`recording`, `tables`, `masks`), may be differentiated
(`derivatives`), and runs on a tile in a kernel (`operations`) or on whole arrays (`xla`).
"""
