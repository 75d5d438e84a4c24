apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: enhance}
spec:
  models:
    - {name: tile, uri: "builtin://tile", colocateWith: router, options: {size: 112, overlap: 16}}
    - {name: net, uri: "s3://models/enhancer.pt2"}    # x: FP32 [batch, 112, 112, 3]
    - {name: stitch, uri: "builtin://stitch", colocateWith: router}
  steps:
    - {name: tile, model: tile}
    - {name: net, model: net, inputs: {x: tile.patches}}
    - {name: stitch, model: stitch, inputs: {patches: net, grid: tile.grid}}
