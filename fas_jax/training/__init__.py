"""Fitting a denoising network."""
