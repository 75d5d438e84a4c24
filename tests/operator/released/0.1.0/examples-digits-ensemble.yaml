# Run train.py first. `expose` lets the demo ask each member on its own as well.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: digits}
spec:
  models:
    - {name: linear, uri: artifacts/linear.pt2, expose: true}
    - {name: mlp, uri: artifacts/mlp.pt2, expose: true}
    - {name: cnn, uri: artifacts/cnn.pt2, expose: true}
  combine:
    method: mean
    weights: {linear: 1, mlp: 2, cnn: 2}
