"""Choosing which ports to probe, and carrying what is known from slot to slot."""
