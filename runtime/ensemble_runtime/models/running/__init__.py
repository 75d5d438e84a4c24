"""Serves a loaded model. `runner.py` decides where each forward pass runs, and `forward.py` runs it."""
