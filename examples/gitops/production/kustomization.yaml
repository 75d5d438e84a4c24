apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: photos
resources: [../base]
patches:
  # A JSON patch, because Kustomize would replace the whole of a custom resource's list in a merge.
  - target: {kind: EnsembleService, name: photos}
    patch: |
      - {op: test, path: /spec/models/1/name, value: vit}
      - {op: add, path: /spec/models/1/gpus, value: 1}
      - {op: add, path: /spec/models/1/autoscaling, value: {maxReplicas: 4}}
      - {op: add, path: /spec/router, value: {replicas: 2}}
