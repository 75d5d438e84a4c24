"""The operator's own Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

_PREFIX = "ensemble_operator"

LEADER = Gauge(f"{_PREFIX}_leader", "1 in the replica that holds the Lease.")
QUEUED = Gauge(f"{_PREFIX}_queued_services", "Services waiting to be reconciled.")
RECONCILE_SECONDS = Histogram(f"{_PREFIX}_reconcile_duration_seconds", "Time of each reconcile.")
RECONCILE_ERRORS = Counter(f"{_PREFIX}_reconcile_errors_total", "Reconciles that failed and will be retried.")
API_REQUESTS = Counter(f"{_PREFIX}_api_requests_total", "Calls to the API server.", ["method", "code"])
POLL_ERRORS = Counter(f"{_PREFIX}_poll_errors_total", "Times that a pod's metrics could not be read.")
CONDITION = Gauge(
    f"{_PREFIX}_service_condition",
    "1 where a service's condition is true.",
    ["service_namespace", "service_name", "condition"],
)
CANARY_STEP = Gauge(
    f"{_PREFIX}_canary_step",
    "The number of the step that a service's canary is at, or ended at.",
    ["service_namespace", "service_name", "phase"],
)
