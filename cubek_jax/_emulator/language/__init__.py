"""Reads PTX into steps that the emulator can run."""
