# What the cascade is compared with: every digit goes to every big model.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: full}
spec:
  models:
    - {name: big-1, uri: artifacts/big-1.pt2}
    - {name: big-2, uri: artifacts/big-2.pt2}
    - {name: big-3, uri: artifacts/big-3.pt2}
  combine: {method: mean}
