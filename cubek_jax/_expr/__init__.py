"""Score functions, masks and matmul epilogues are all elementwise programs of one form.

A `Program` is recorded from a jaxpr (`recording`, `tables`, `masks`), may be differentiated
(`derivatives`), and runs on a tile in a kernel (`operations`) or on whole arrays (`xla`).
"""
