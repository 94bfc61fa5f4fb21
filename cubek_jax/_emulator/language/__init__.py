"""This package reads PTX into steps that the emulator can run."""
