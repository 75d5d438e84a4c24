# A small model answers the digits that it is sure of, and the ensemble the rest. Run train.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: cascade}
spec:
  models:
    - {name: small, uri: artifacts/small.pt2, expose: true}
    - {name: big-1, uri: artifacts/big-1.pt2}
    - {name: big-2, uri: artifacts/big-2.pt2}
    - {name: big-3, uri: artifacts/big-3.pt2}
  steps:
    - {name: small, model: small}
    - {name: big-1, model: big-1}
    - {name: big-2, model: big-2}
    - {name: big-3, model: big-3}
    - name: full
      combine: {method: mean, of: [big-1, big-2, big-3]}
      when: {tensor: small.probs, maxBelow: 0.98}
    - {name: best, combine: {method: fallback, of: [full, small]}}
