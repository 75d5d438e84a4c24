# The slim image: the operator and routers. An empty tag means the chart's appVersion.
image:
  repository: ensemble-serving
  tag: ""
# The image with frameworks: every pod that hosts a model.
runtimeImage:
  repository: ensemble-serving-runtime
  tag: ""

# The namespaces to serve. Empty means all of them; otherwise the operator gets Roles in these alone.
watchNamespaces: []

crd:
  # The CRD is upgraded with the chart and kept on uninstall. Turn this off in all but one release.
  install: true

networkPolicy:
  # Each service gets a NetworkPolicy that keeps all but its routers and the operator from calling its models.
  enabled: true
  # NetworkPolicy peers that may reach the port of model pods that has only probes and metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# The ephemeral-storage request of each pod that downloads a model or requirements, unless its manifest has
# one. GKE Autopilot needs it, because there a pod without one is evicted at 1Gi.
downloadStorage: ""

autoscaling:
  pollInterval: 5s
  # A replica is removed only when it has not been needed for this long. It is also the default of a
  # model's `scaleToZeroAfter`.
  scaleDownDelay: 5m

# The operator's own pods. One holds the Lease and works; the others stand by.
replicas: 2
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}
imagePullSecrets: []
podAnnotations: {}
podLabels: {}
env: []
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""

monitoring:
  # For the objects below. kube-prometheus-stack picks up only those with `release: <its release's name>`.
  labels: {}
  # These two need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    window: 5m  # that rates are taken over
    for: 5m
    slowRollout: 1h  # how long a service may be on its way to Ready
  # A ConfigMap that Grafana's sidecar loads.
  dashboard:
    enabled: false
