"""A stand-in for a feature store: POST a list of accounts, and get three features of each 50 ms later."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


def features_of(accounts: list[int]) -> np.ndarray:
    """Invented: the account's age in years, its payments today, and its disputes."""
    chances = [np.random.default_rng(abs(account)) for account in accounts]
    return np.array([[c.exponential(3), c.poisson(2), c.poisson(0.4)] for c in chances], np.float32)


class Store(BaseHTTPRequestHandler):
    def wait(self) -> None:
        time.sleep(0.05)

    def do_POST(self) -> None:
        accounts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.wait()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(features_of(accounts).tolist()).encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 8100), Store).serve_forever()
