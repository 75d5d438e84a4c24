"""Send 16 images at once to the running service: python demo.py [URL]"""

import sys

import numpy as np

from ensemble_runtime import Client

images = np.random.default_rng(0).random((16, 224, 224, 3), np.float32)
with Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000") as client:
    futures = [client.submit("patches", {"image": image}) for image in images]
    results = np.stack([future.result()["image"] for future in futures])
print(f"{len(results)} images of {results.shape[1:]} came back")
print(f"Contrast (standard deviation) went from {images.std():.2f} to {results.std():.2f}")
