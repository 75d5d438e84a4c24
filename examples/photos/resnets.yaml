# Models of two libraries, each with its own preparation of the image. It needs the `timm` extra.
#
# ensemblectl run examples/photos/resnets.yaml
# ensemblectl infer http://127.0.0.1:8000 image=@examples/photos/cat.jpg
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: resnets}
spec:
  models:
    - {name: timm, uri: "hf://timm/resnet18.a1_in1k"}
    - {name: transformers, uri: "hf://microsoft/resnet-50"}
  combine: {method: mean}
