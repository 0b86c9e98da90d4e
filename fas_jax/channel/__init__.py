"""Channel models, probing patterns and simulated observations."""
