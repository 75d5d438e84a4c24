"""The operator: turns each EnsembleService into pods, and reports on them."""
