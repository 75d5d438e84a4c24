apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: detect}
spec:
  steps:
    - {name: detect, remote: {url: "http://triton:8000", model: yolo_trt}}
