"""Send the pages at once to the running service: python demo.py [URL]"""

import sys
from pathlib import Path

import numpy as np

from ensemble_runtime import Client

held_out = np.load(Path(__file__).parent / "artifacts/pages.npz")
with Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000") as client:
    futures = [client.submit("reader", {"page": page}) for page in held_out["pages"]]
    for future, written in zip(futures, held_out["written"], strict=True):
        digits = future.result()["digits"]
        print(f"{len(digits):>2} crops: read [{''.join(map(str, digits))}], written [{written}]")
