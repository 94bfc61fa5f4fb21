"""These modules define the instructions that access memory, or that order accesses to it."""
