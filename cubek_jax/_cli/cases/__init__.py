"""This package holds the cases that `check`, `bench` and `tune` run."""
