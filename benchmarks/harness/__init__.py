"""Starts two servers on the same work, loads them in turn, and reports the ratio. Start at `table.py`."""
