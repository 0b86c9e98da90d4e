"""The experiments of the paper, and the benchmark. This folder is not installed."""
