apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: tagger}
spec:
  models:
    - name: tagger
      code: |
        def predict(ids, mask, scale):
            return ids * mask * scale
      inputs:
        - {name: ids, datatype: INT64, shape: [batch, length], padValue: 0}
        - {name: mask, datatype: INT64, shape: [batch, length], padValue: 0}
        - {name: scale, datatype: INT64, shape: [], default: 1}
      outputs:
        - {name: tags, datatype: INT64, shape: [batch, length]}
      batching: {maxBatchSize: 64}
