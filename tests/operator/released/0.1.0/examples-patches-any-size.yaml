# The same pipeline with no code, for an image of any size. Run export.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: patches}
spec:
  models:
    - {name: tile, uri: "builtin://tile", colocateWith: router, options: {size: 112}}
    - name: enhancer
      uri: artifacts/enhancer.pt2
      batching: {maxBatchSize: 16, maxQueueDelay: 20ms}   # room for four images of 224 x 224
    - {name: stitch, uri: "builtin://stitch", colocateWith: router}
  steps:
    - {name: split, model: tile}
    - {name: enhance, model: enhancer, inputs: {x: split.patches}}
    - {name: join, model: stitch, inputs: {patches: enhance, grid: split.grid}}
