# Apply this, send it requests, and then change the model's `uri` to hf://microsoft/resnet-34.
# docs/rollouts.md says what happens next.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: photos}
spec:
  models:
    - {name: resnet, uri: "hf://microsoft/resnet-18"}
  rollout: Canary
  canary:
    steps:
      - {shadow: 100, duration: 2m}   # callers get none of its answers yet
      - {weight: 10, duration: 2m}
      - {weight: 50}                  # waits for the annotation ensembleserving.io/promote
    minRequests: 50
    maxDisagreement: 0.3              # another architecture is meant to answer differently
    maxLatencyRatio: 3
