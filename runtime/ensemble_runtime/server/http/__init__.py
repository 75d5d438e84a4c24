"""The HTTP transport. `connection.py` has the socket, and gives a request to `fast_path.py` or aiohttp."""
