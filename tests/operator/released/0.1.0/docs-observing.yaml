apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: photos}
spec:
  router:
    env:
      - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector.monitoring:4318"}
      - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
      - {name: OTEL_TRACES_SAMPLER_ARG, value: "0.01"}
  models:
    - name: resnet
      uri: hf://microsoft/resnet-50
      env:
        - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector.monitoring:4318"}
