"""Global and shared memory, with checks of bounds, alignment and races."""
