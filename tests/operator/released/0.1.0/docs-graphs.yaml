apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: reader}
spec:
  models:
    - {name: detector, uri: "s3://models/detector.pt2"}     # page -> crops, boxes
    - {name: first, uri: "s3://models/first.pt2"}           # x: [batch, 8, 8] -> probs
    - {name: second, uri: "s3://models/second.pt2"}
  steps:
    - {name: detect, model: detector}
    - {name: first, model: first, inputs: {x: detect.crops}}
    - {name: second, model: second, inputs: {x: detect.crops}}
    - {name: both, combine: {method: mean, of: [first, second]}}
  outputs: {boxes: detect.boxes, probs: both}
