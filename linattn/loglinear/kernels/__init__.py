"""Log-linear attention in Triton."""
