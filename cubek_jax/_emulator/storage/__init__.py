"""This package models global and shared memory, and checks bounds, alignment and races."""
