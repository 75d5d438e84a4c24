"""The page at a router's `/`. `routes.py` serves it, `live.py` measures, and `example.py` makes a request."""
