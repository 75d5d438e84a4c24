# Prometheus rules. The chart fills in $window and $for, from monitoring.alerts.
# The shares leave out invalid requests, or a flood of wrong keys would hide the failures.
- alert: EnsembleRequestsFailing
  expr: |
    sum by (namespace, ensemble) (rate(ensemble_requests_total{outcome=~"model|unavailable|deadline"}[$window]))
      / sum by (namespace, ensemble) (rate(ensemble_requests_total{outcome!="invalid"}[$window])) > 0.05
  for: $for
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.namespace }}/{{ $labels.ensemble }} fails {{ $value | humanizePercentage }} of its requests."
    description: The router's log has the outcome and id of failed requests; a model pod's log has the traceback.
- alert: EnsembleRefusingRequests
  expr: |
    sum by (namespace, ensemble) (rate(ensemble_requests_total{outcome="overloaded"}[$window]))
      / sum by (namespace, ensemble) (rate(ensemble_requests_total{outcome!="invalid"}[$window])) > 0.01
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.namespace }}/{{ $labels.ensemble }} refuses {{ $value | humanizePercentage }} of its requests."
    description: A queue is full, or longer than the deadline. Give the busiest model more replicas.
- alert: EnsembleModelDown
  expr: max by (namespace, ensemble, model) (ensemble_replicas) == 0
  for: $for
  labels: {severity: critical}
  annotations:
    summary: "No router of {{ $labels.namespace }}/{{ $labels.ensemble }} reaches a replica of {{ $labels.model }}."
    description: "`kubectl describe ens` gives the cause. A first load that is slow also looks like this."
- alert: EnsembleMemberAbsent
  expr: sum by (namespace, ensemble, step, member) (rate(ensemble_absent_members_total[$window])) > 0
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.namespace }}/{{ $labels.ensemble }} answers without {{ $labels.member }}."
    description: The member fails or times out, and minMembers hides that from callers.
- alert: EnsembleModelSaturated
  expr: avg by (namespace, ensemble, model) (rate(ensemble_busy_seconds_total[$window])) > 0.9
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.model }} of {{ $labels.namespace }}/{{ $labels.ensemble }} is busy {{ $value | humanizePercentage }} of the time."
    description: More load will mean larger batches, and then longer queues. Raise replicas or autoscaling.maxReplicas.
- alert: EnsembleStalled
  expr: max by (service_namespace, service_name) (ensemble_operator_service_condition{condition="Stalled"}) == 1
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "The newest spec of {{ $labels.service_namespace }}/{{ $labels.service_name }} cannot be rolled out."
    description: "`kubectl describe ens` gives the reason. An earlier revision may still be serving."
