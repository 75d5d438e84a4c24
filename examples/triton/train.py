"""Train the ONNX model of the Triton repository in models/, and save some held-out images to try it on.

The data is the UCI handwritten digits that ship with scikit-learn, by E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx.parser
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

HERE = Path(__file__).parent
HELD_OUT = 40
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[N, 64] pixels) => (float[N, 10] logits) { logits = Gemm(pixels, weights, bias) }
"""


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    pixels /= 16
    fitted = LogisticRegression(C=10, max_iter=1000).fit(pixels[HELD_OUT:], digits[HELD_OUT:])
    model = onnx.parser.parse_model(GRAPH)
    for name, values in (("weights", fitted.coef_.T), ("bias", fitted.intercept_)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    (HERE / "models/classifier/1").mkdir(exist_ok=True)
    onnx.save(model, HERE / "models/classifier/1/model.onnx")

    (HERE / "artifacts").mkdir(exist_ok=True)
    for index in range(HELD_OUT):
        image = Image.fromarray((pixels[index].reshape(8, 8) * 255).astype(np.uint8)).resize((32, 32))
        image.save(HERE / f"artifacts/{index}-shows-{digits[index]}.png")


if __name__ == "__main__":
    main()
