"""The hybrid mixer's small modules in Triton."""
