"""`compile` on the CPU. Start with `compiled.py`."""
