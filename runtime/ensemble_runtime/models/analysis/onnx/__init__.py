"""ONNX graphs: `walk.py` follows the rows, with the rules in `operations.py`."""
