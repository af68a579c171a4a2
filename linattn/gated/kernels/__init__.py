"""Gated attention in Triton."""
