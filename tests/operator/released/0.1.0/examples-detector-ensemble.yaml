# Finds any number of handwritten digits on a page, and reads each. Run train.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: reader}
spec:
  models:
    - name: detector                      # no `batch`: one page a call, and as many crops as it finds
      uri: detect.py
      requirements: [scipy]
      inputs: [{name: page, datatype: FP32, shape: [height, width]}]
      outputs:
        - {name: crops, datatype: FP32, shape: [count, 8, 8]}
        - {name: boxes, datatype: INT64, shape: [count, 4]}
    - name: classifier                    # `batch`: the crops of different pages share passes
      uri: artifacts/classifier.npz
      entrypoint: Classifier
      code: |
        import numpy as np

        class Classifier:
            def __init__(self, path):
                self.known = dict(np.load(path))

            def __call__(self, crops):
                """The digit of the nearest known crop."""
                distances = ((crops[:, None] - self.known["crops"]) ** 2).sum((2, 3))
                return self.known["digits"][distances.argmin(1)]
      inputs: [{name: crops, datatype: FP32, shape: [batch, 8, 8]}]
      outputs: [{name: digits, datatype: INT64, shape: [batch]}]
  steps:
    - {name: detect, model: detector}
    - {name: classify, model: classifier, inputs: {crops: detect.crops}}
  outputs: {boxes: detect.boxes, digits: classify}
