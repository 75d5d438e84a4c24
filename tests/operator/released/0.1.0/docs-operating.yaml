apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: photos}
spec:
  models:
    - name: vit
      uri: hf://google/vit-base-patch16-224
      gpus: 1
      autoscaling: {minReplicas: 1, maxReplicas: 4}
      resources: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 4Gi}}
      podTemplate:
        spec:
          priorityClassName: serving
          securityContext: {fsGroup: 65532}   # so that the server may write to the volume
          volumes:   # keep downloads between pods
            - {name: home, persistentVolumeClaim: {claimName: model-cache}}
  router: {replicas: 2}
  auth: {secretName: photos-keys}
