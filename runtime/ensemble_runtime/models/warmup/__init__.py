"""Runs a model on sample inputs before it serves. `warm_up.py` is the place to start."""
