apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: photos}
spec:
  models:
    - {name: resnet, uri: "hf://microsoft/resnet-50", gpus: 1}
    - {name: vit, uri: "hf://google/vit-base-patch16-224", gpus: 1}
  combine: {method: mean}
