"""The same computations in PyTorch and NumPy, for the benchmark to race."""
