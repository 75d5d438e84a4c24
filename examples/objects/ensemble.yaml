# DETR finds the objects in a photo, and a classifier takes a closer look at each. DETR needs the `timm` extra.
#
# ensemblectl run examples/objects/ensemble.yaml
# ensemblectl infer http://127.0.0.1:8000 image=@examples/photos/cat.jpg
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: objects}
spec:
  models:
    - {name: detr, uri: "hf://facebook/detr-resnet-50", inputs: [{name: threshold, default: 0.9}]}
    - {name: crop, uri: "builtin://crop", colocateWith: detr}
    - {name: resnet, uri: "hf://microsoft/resnet-50"}
  steps:
    - {name: detect, model: detr}
    - {name: crop, model: crop, inputs: {image: request.image, objects: detect.objects}}
    - {name: classify, model: resnet, inputs: {image: crop.crops}}
  # A row for each object. `rows` says which of the request's images it is in.
  outputs: {objects: crop.objects, probs: classify.probs, rows: crop.rows}
