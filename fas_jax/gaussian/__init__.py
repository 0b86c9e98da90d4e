"""The linear-Gaussian core, and what is inferred with it."""
