"""Sparse softmax attention in Triton."""
