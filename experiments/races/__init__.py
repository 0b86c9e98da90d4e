"""The parts of the benchmark, and the same computations in PyTorch and NumPy for them to race."""
