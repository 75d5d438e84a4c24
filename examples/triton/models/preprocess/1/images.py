import io

import numpy as np
from PIL import Image


def pixels_of(encoded: bytes, side: int) -> np.ndarray:
    """A flat row of grey values from 0 to 1."""
    image = Image.open(io.BytesIO(encoded)).convert("L").resize((side, side), Image.Resampling.BOX)
    return np.asarray(image).ravel() / 255
