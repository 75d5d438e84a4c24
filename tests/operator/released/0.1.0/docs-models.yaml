apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: tagger}
spec:
  models:
    - name: tagger
      uri: s3://models/tagger.pt2
      inputs: [{name: tokens, shape: [batch, length], padValue: 0}]
      outputs: [{name: scores, labels: [noun, verb, other]}]
