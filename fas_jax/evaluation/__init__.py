"""Sweeps, tuning, profiling, tables and plots."""
