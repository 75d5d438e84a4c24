# Run export.py first. In a cluster, give the enhancer a `uri` such as s3://models/enhancer.pt2.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: patches}
spec:
  models:
    - name: splitter
      colocateWith: router
      code: |
        import numpy as np
        def predict(image):
            corners = [(top, left) for top in (0, 112) for left in (0, 112)]
            return {"patches": np.stack([image[t:t + 112, l:l + 112] for t, l in corners]),
                    "where": np.array([f"{t},{l}" for t, l in corners])}
      inputs: [{name: image, datatype: FP32, shape: [224, 224, 3]}]
      outputs:
        - {name: patches, datatype: FP32, shape: [count, 112, 112, 3]}
        - {name: where, datatype: BYTES, shape: [count]}
    - name: enhancer                      # its signature, x: [batch, 112, 112, 3], is read from the file
      uri: artifacts/enhancer.pt2
      gpus: 1
      replicas: 2
      batching: {maxBatchSize: 2, maxQueueDelay: 100us}
    - name: joiner
      colocateWith: router
      uri: configmap://joiner
      entrypoint: join.py:predict
      inputs:
        - {name: patches, datatype: FP32, shape: [count, 112, 112, 3]}
        - {name: where, datatype: BYTES, shape: [count]}
      outputs: [{name: image, datatype: FP32, shape: [224, 224, 3]}]
  steps:
    - {name: split, model: splitter, inputs: {image: request.image}}
    - {name: enhance, model: enhancer, inputs: {x: split.patches}}
    - {name: join, model: joiner, inputs: {patches: enhance, where: split.where}}
  outputs: {image: join.image}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: joiner}
data:
  join.py: |
    import numpy as np

    def predict(patches, where):
        image = np.empty((224, 224, 3), np.float32)
        for patch, corner in zip(patches, where):
            top, left = map(int, corner.split(b","))
            image[top:top + 112, left:left + 112] = patch
        return image
