"""Store known crops for the classifier, and write held-out digits on some pages.

The data is E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten Digits (UCI, CC BY 4.0), as
scikit-learn ships it.
"""

from pathlib import Path

import detect
import numpy as np
from sklearn.datasets import load_digits

KNOWN = 1500

data, chance = load_digits(), np.random.default_rng(0)
images = (data.images / 16).astype(np.float32)
folder = Path(__file__).parent / "artifacts"
folder.mkdir(exist_ok=True)
crops = [detect.predict(image)["crops"][0] for image in images[:KNOWN]]
np.savez(folder / "classifier.npz", crops=crops, digits=data.target[:KNOWN])

pages, written, unused = np.zeros((4, 32, 128), np.float32), [], iter(range(KNOWN, len(images)))
for page, count in zip(pages, (3, 0, 6, 10), strict=True):
    picks = [next(unused) for _ in range(count)]
    for place, pick in enumerate(picks):
        top = chance.integers(24)
        page[top : top + 8, 12 * place : 12 * place + 8] = images[pick]
    written.append("".join(map(str, data.target[picks])))
np.savez(folder / "pages.npz", pages=pages, written=written)
