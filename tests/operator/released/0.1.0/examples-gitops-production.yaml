apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata:
  name: photos
  namespace: photos
spec:
  combine:
    method: mean
  models:
  - name: resnet
    uri: hf://microsoft/resnet-50
  - autoscaling:
      maxReplicas: 4
    gpus: 1
    name: vit
    uri: hf://google/vit-base-patch16-224
  router:
    replicas: 2
