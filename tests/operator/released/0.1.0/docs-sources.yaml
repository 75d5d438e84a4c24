apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: scorer}
spec:
  models:
    - name: net
      uri: s3://models/net.pt2
      env: [{name: AWS_REGION, value: eu-west-1}]
      envFrom: [{secretRef: {name: s3-keys}}]
