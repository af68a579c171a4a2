"""Distillation of a converted model. Importing this package loads no torch."""
