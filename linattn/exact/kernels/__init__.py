"""The sparse softmax branch in Triton."""
