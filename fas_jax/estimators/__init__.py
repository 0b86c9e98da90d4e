"""Every estimator, and the table of their names."""
