"""This package does context parallelism: attention on a sequence that several devices share."""
