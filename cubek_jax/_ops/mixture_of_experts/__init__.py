"""This package implements `mixture_of_experts`, on one device and over a mesh."""
