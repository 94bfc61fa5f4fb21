"""Holds the matmul's selector, and the kernel code that every backend shares."""
