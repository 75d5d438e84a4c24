"""Rewrites for the CPU. Start with `compiled.py` for `compile`, and `int8.py` for `precision: int8`."""
