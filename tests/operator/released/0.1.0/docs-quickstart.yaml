apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: scores}
spec:
  models:
    - name: low
      code: |
        def predict(features):
            return features.min(axis=1)
      inputs: &features [{name: features, datatype: FP32, shape: [batch, 3]}]
      outputs: &score [{name: score, datatype: FP32, shape: [batch]}]
    - name: high
      code: |
        def predict(features):
            return features.max(axis=1)
      inputs: *features
      outputs: *score
  combine:
    method: mean
    weights: {low: 3, high: 1}
