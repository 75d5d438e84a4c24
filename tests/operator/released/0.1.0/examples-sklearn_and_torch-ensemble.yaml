# A scikit-learn forest beside a torch network. Run train.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: wine}
spec:
  models:
    - name: forest
      uri: artifacts/forest.joblib
      requirements: [scikit-learn]  # in a cluster, pin the version that trained it
      entrypoint: Forest
      code: |
        import joblib

        class Forest:
            def __init__(self, path):
                self.forest = joblib.load(path)

            def __call__(self, features):
                return self.forest.predict_proba(features)
      inputs: [{name: features, datatype: FP32, shape: [batch, 13]}]
      outputs: [{name: probs, datatype: FP32, shape: [batch, 3]}]
    - {name: network, uri: artifacts/network.pt2}
  combine: {method: mean}
