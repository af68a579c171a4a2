"""The released path of these names."""

from linconvert.evaluate.bench import bench, parse_lengths, print_results

__all__ = ["bench", "parse_lengths", "print_results"]
