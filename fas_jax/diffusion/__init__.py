"""The denoising network and the guided sampler."""
