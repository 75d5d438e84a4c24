"""Train a Keras model of two inputs on synthetic reviews, in which high token ids are the kind words.

Usage: train.py [FOLDER]
"""

import os
import sys
from pathlib import Path

import numpy as np

os.environ["KERAS_BACKEND"] = "torch"

import keras


def main(folder: Path) -> keras.Model:
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    mask = keras.Input((None,), dtype="bool", name="mask")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(100, 16)(tokens), mask=mask)
    model = keras.Model([tokens, mask], keras.layers.Dense(2, activation="softmax", name="probs")(pooled))

    random = np.random.default_rng(0)
    ids = random.integers(100, size=(2048, 12), dtype=np.int32)
    real = np.arange(12) < random.integers(1, 13, size=(2048, 1))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit([ids, real], ids.mean(1, where=real) > 49.5, batch_size=256, epochs=3, verbose=0)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "sentiment.keras")
    return model


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "artifacts")
