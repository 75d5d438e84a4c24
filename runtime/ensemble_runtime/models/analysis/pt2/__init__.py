"""Graphs from `torch.export`: `walk.py` follows the rows, with the rules in `operations.py`."""
