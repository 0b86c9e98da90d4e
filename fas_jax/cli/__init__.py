"""The fas-jax command."""
