# A Keras model that takes [tokens, mask], served as it was saved. Run train.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: reviews}
spec:
  models:
    - name: sentiment
      uri: artifacts/sentiment.keras
      # The file gives the names and datatypes. These lines let different lengths share a pass.
      inputs:
        - {name: tokens, shape: [batch, length], padValue: 0}
        - {name: mask, shape: [batch, length], padValue: 0}
      outputs: [{name: probs, labels: [negative, positive]}]
