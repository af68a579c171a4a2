"""The Triton kernels of the ragged cache."""
