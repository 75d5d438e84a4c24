# Prometheus rules. The chart fills in $window, $for and $slowRollout from monitoring.alerts, and $operator
# with the labels of its own pods.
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
# One router that finds the model asleep is enough: that of a revision which is still loading never does.
- alert: EnsembleModelDown
  expr: |
    max by (namespace, ensemble, model) (ensemble_replicas) == 0
      unless max by (namespace, ensemble, model) (ensemble_asleep) == 1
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
# The square root of a count of rare events varies by about a half, so 2 is four standard deviations.
# The sample is small, so it takes hours. Only running routers count, so that a new fit ends the alert.
- alert: EnsembleCascadeDrifted
  expr: |
    sum by (namespace, ensemble, step) (
      increase(ensemble_audited_rows_total{outcome="disagreed"}[6h])
        and ignoring (outcome) ensemble_audit_max_disagreement
    ) > (2 + sqrt(sum by (namespace, ensemble, step) (
      increase(ensemble_audited_rows_total{outcome=~"agreed|disagreed"}[6h])
        * ignoring (outcome) group_left ensemble_audit_max_disagreement
    ))) ^ 2
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "The cascade {{ $labels.step }} of {{ $labels.namespace }}/{{ $labels.ensemble }} differs from its full ensemble more often than maxDisagreement allows."
    description: The traffic is no longer like the data that it was fitted on. Run `ensemblectl fit` on recent requests.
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
- alert: EnsembleUnavailable
  expr: max by (service_namespace, service_name) (ensemble_operator_service_condition{condition="Available"}) == 0
  for: $for
  labels: {severity: critical}
  annotations:
    summary: "No revision of {{ $labels.service_namespace }}/{{ $labels.service_name }} can answer."
    description: "`kubectl describe ens` gives the reason. A first load that is slow also looks like this."
- alert: EnsembleNotConverging
  expr: |
    max by (service_namespace, service_name) (ensemble_operator_service_condition{condition="Reconciling"}) == 1
      unless on (service_namespace, service_name) ensemble_operator_canary_step{phase=~"Running|Paused"}
  for: $slowRollout
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.service_namespace }}/{{ $labels.service_name }} has been on its way to Ready for over $slowRollout."
    description: "`kubectl describe ens` says which pods it waits for, and their logs show how far they are."
# A pod that stops between two polls causes an error or two.
- alert: EnsembleOperatorCannotPoll
  expr: sum by (namespace) (increase(ensemble_operator_poll_errors_total{$operator}[$window])) > 5
  for: $for
  labels: {severity: warning}
  annotations:
    summary: "The operator in {{ $labels.namespace }} cannot read the metrics of some pods."
    description: Autoscaling stops for them, and a rollout with minMembers waits. Look for a NetworkPolicy or a mesh in between.
- alert: EnsembleOperatorHasNoLeader
  expr: absent(ensemble_operator_leader{$operator} == 1)
  for: $for
  labels: {severity: critical}
  annotations:
    summary: "No replica of the operator is working."
    description: Services go on answering, but nothing is rolled out, repaired or scaled, and the alerts on their conditions are silent.
