"""The cases that `check`, `bench` and `tune` run."""
