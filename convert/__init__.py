"""Checkpoint in, repository out. Importing this package loads no torch."""
