# The Grafana dashboard's panels, three to a row. templates/monitoring-dashboard.yaml makes JSON of them,
# and fills in $chosen, the selected service, and $window.
- title: Requests, by outcome
  unit: reqps
  queries:
    "{{outcome}}": sum by (outcome) (rate(ensemble_requests_total{$chosen}[$window]))
- title: Request latency
  unit: s
  queries:
    median: histogram_quantile(0.5, sum by (le) (rate(ensemble_request_duration_seconds_bucket{$chosen}[$window])))
    99th percentile: histogram_quantile(0.99, sum by (le) (rate(ensemble_request_duration_seconds_bucket{$chosen}[$window])))
- title: Replicas
  description: The most that any router can call.
  unit: none
  queries:
    "{{model}}": max by (model) (ensemble_replicas{$chosen})
    routers that have met every model: sum(ensemble_graph_whole{$chosen})
    workers replaced: sum(increase(ensemble_worker_restarts_total{$chosen}[$window])) or vector(0)
- title: Models asleep
  description: 1 while a model is scaled to zero, and no request wants it.
  unit: none
  queries:
    "{{model}}": min by (model) (ensemble_asleep{$chosen})
- title: Step latency, 99th percentile
  description: Queues, the network and passes together.
  unit: s
  queries:
    "{{step}}": histogram_quantile(0.99, sum by (step, le) (rate(ensemble_step_duration_seconds_bucket{$chosen}[$window]))) >= 0
- title: Queue wait, 99th percentile
  description: A model in its own pod has one queue in the router and one in that pod. A remote step's is remote/<step>.
  unit: s
  queries:
    "{{model}} in {{role}}": histogram_quantile(0.99, sum by (model, role, le) (rate(ensemble_queue_duration_seconds_bucket{$chosen}[$window])))
- title: Pass time, 99th percentile
  unit: s
  queries:
    "{{model}}": histogram_quantile(0.99, sum by (model, le) (rate(ensemble_pass_duration_seconds_bucket{$chosen}[$window])))
- title: Rows a batch
  unit: none
  queries:
    "{{model}}": >-
      sum by (model) (rate(ensemble_batch_rows_sum{$chosen}[$window]))
      / sum by (model) (rate(ensemble_batch_rows_count{$chosen}[$window]))
    "{{model}}, at most": max by (model) (ensemble_max_batch_rows{$chosen})
- title: Queued rows
  unit: none
  queries:
    "{{model}}": sum by (model) (ensemble_queued_rows{$chosen})
- title: Busy time
  description: The share of the time that a model's instances spend in passes.
  unit: percentunit
  queries:
    "{{model}}": avg by (model) (rate(ensemble_busy_seconds_total{$chosen}[$window]))
- title: Padding
  description: The share of what a model computes that is padding. Either of its two queues may add some.
  unit: percentunit
  queries:
    "{{model}}": >-
      sum by (model) (rate(ensemble_padding_positions_total{$chosen}[$window]))
      / max by (model) (sum by (model, role) (rate(ensemble_batched_positions_total{$chosen}[$window])))
- title: Disagreement with the ensemble
  description: A member that almost never disagrees adds little to the others.
  unit: percentunit
  queries:
    "{{member}} in {{step}}": >-
      sum by (step, member) (rate(ensemble_disagreeing_rows_total{$chosen}[$window]))
      / sum by (step, member) (rate(ensemble_compared_rows_total{$chosen}[$window]))
- title: Rows that reach each stage of a cascade
  unit: percentunit
  queries:
    "{{step}}": >-
      sum by (step) (rate(ensemble_matched_rows_total{$chosen}[$window]))
      / sum by (step) (rate(ensemble_tested_rows_total{$chosen}[$window]))
- title: A cascade's disagreement with its full ensemble
  description: The share of all rows whose top class differs, in the audit's sample of the last six hours.
  unit: percentunit
  queries:
    "{{step}}": >-
      sum by (step) (increase(ensemble_audited_rows_total{$chosen, outcome="disagreed"}[6h]))
      / sum by (step) (increase(ensemble_audited_rows_total{$chosen, outcome=~"agreed|disagreed"}[6h]))
    "{{step}}: allowed": max by (step) (ensemble_audit_max_disagreement{$chosen})
- title: Audited rows, by outcome
  description: Rows are shed while the models are too busy to check them.
  unit: rowsps
  queries:
    "{{step}}: {{outcome}}": sum by (step, outcome) (rate(ensemble_audited_rows_total{$chosen}[$window]))
- title: Answers without a member
  unit: reqps
  queries:
    "{{member}} in {{step}}": sum by (step, member) (rate(ensemble_absent_members_total{$chosen}[$window]))
- title: Requests for which a step failed
  unit: reqps
  queries:
    "{{step}}: {{outcome}}": sum by (step, outcome) (rate(ensemble_step_failures_total{$chosen}[$window]))
- title: GPU memory
  unit: bytes
  queries:
    "{{pod}} {{device}}": max by (pod, device) (ensemble_gpu_memory_bytes{$chosen})
- title: Request bytes in flight
  unit: bytes
  queries:
    "{{pod}}": max by (pod) (ensemble_in_flight_bytes{$chosen, role="router"})
- title: Canary, step
  description: The share of the requests that the new revision answers (weight), or gets a copy of (shadow).
  unit: percent
  queries:
    "{{mode}}": max by (mode) (ensemble_canary_percent{$chosen})
- title: Canary, errors and disagreement
  description: The operator judges these over the whole step; see status.canary.
  unit: percentunit
  queries:
    "errors of {{side}}": >-
      sum by (side) (rate(ensemble_canary_requests_total{$chosen, outcome="error"}[$window]))
      / sum by (side) (rate(ensemble_canary_requests_total{$chosen}[$window]))
    answers that differ: >-
      sum(rate(ensemble_canary_disagreed_total{$chosen}[$window]))
      / sum(rate(ensemble_canary_compared_total{$chosen}[$window]))
- title: Canary, latency
  unit: s
  queries:
    "median of {{side}}": histogram_quantile(0.5, sum by (side, le) (rate(ensemble_canary_duration_seconds_bucket{$chosen}[$window])))
    "95th percentile of {{side}}": histogram_quantile(0.95, sum by (side, le) (rate(ensemble_canary_duration_seconds_bucket{$chosen}[$window])))
- title: Canary, requests
  description: Copies count as the candidate's requests. They are shed under load.
  unit: reqps
  queries:
    "{{side}}": sum by (side) (rate(ensemble_canary_requests_total{$chosen}[$window]))
    answered in the candidate's place: sum(rate(ensemble_canary_fallbacks_total{$chosen}[$window])) or vector(0)
    shed: sum(rate(ensemble_canary_shed_total{$chosen}[$window])) or vector(0)
    could not be sent: sum(rate(ensemble_canary_unsent_total{$chosen}[$window])) or vector(0)
