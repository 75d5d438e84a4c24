"""Every Prometheus metric of a serving pod. Label values come from the manifest, never from a request."""

from prometheus_client import Counter, Gauge

from ensemble_runtime.observability.histogram import Histogram

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def _duration(what: str, description: str, label: str) -> Histogram:
    return Histogram(f"ensemble_{what}_duration_seconds", description, label, _SECONDS)


# Where requests arrive.
REQUESTS = Counter("ensemble_requests_total", "Requests, by how they ended.", ["model", "outcome"])
REQUEST_SECONDS = _duration("request", "Time from a parsed request to its answer.", "model")
BYTES_IN_FLIGHT = Gauge("ensemble_in_flight_bytes", "Bytes charged to the requests being served.")

# In the graph.
STEP_SECONDS = _duration("step", "Time that a step took for each request, queues included.", "step")
STEP_INFO = Gauge("ensemble_step_info", "1, for the model that a step calls.", ["step", "model"])
STEP_FAILURES = Counter(
    "ensemble_step_failures_total", "Requests for which a step failed or timed out.", ["step", "outcome"]
)
TESTED = Counter("ensemble_tested_rows_total", "Rows that a model step's `when` tested.", ["step"])
MATCHED = Counter("ensemble_matched_rows_total", "Tested rows that went on to the model.", ["step"])
ABSENT = Counter("ensemble_absent_members_total", "Requests combined without a member.", ["step", "member"])
COMPARED = Counter("ensemble_compared_rows_total", "Sampled rows that a member answered.", ["step", "member"])
DISAGREED = Counter(
    "ensemble_disagreeing_rows_total",
    "Sampled rows on which a member's top class was not the ensemble's.",
    ["step", "member"],
)
AUDITED = Counter(
    "ensemble_audited_rows_total", "Rows sampled by a cascade's audit, by what it found.", ["step", "outcome"]
)
AUDIT_BOUND = Gauge("ensemble_audit_max_disagreement", "The audit's `maxDisagreement`.", ["step"])
REPLICAS = Gauge("ensemble_replicas", "Replicas that this router can call. Each worker is one.", ["model"])
ASLEEP = Gauge("ensemble_asleep", "1 while a model is scaled to zero, and no request wants it.", ["model"])
WHOLE = Gauge("ensemble_graph_whole", "1 once every model of the graph has been met, and fits.", ["model"])

ARTIFACT = Gauge("ensemble_artifact_info", "The digest of a model's artifact.", ["model", "sha256", "commit"])

# In a serving router, during a canary. `side` is `serving` or `candidate`.
CANARY_PERCENT = Gauge("ensemble_canary_percent", "The step's `shadow` or `weight`.", ["mode"])
CANARY_REQUESTS = Counter(
    "ensemble_canary_requests_total", "Requests and copies, by revision.", ["side", "outcome"]
)
CANARY_SECONDS = _duration("canary", "Time of an answer inside its revision's router.", "side")
CANARY_COMPARED = Counter("ensemble_canary_compared_total", "Copies that both answered.", ["model"])
CANARY_DISAGREED = Counter(
    "ensemble_canary_disagreed_total", "Compared copies, each by the share of it that disagrees.", ["model"]
)
CANARY_SHED = Counter("ensemble_canary_shed_total", "Copies dropped because of load.", ["model"])
CANARY_UNSENT = Counter(
    "ensemble_canary_unsent_total", "Requests and copies that the candidate could not be sent.", ["model"]
)
CANARY_FALLBACKS = Counter(
    "ensemble_canary_fallbacks_total", "Requests answered in the candidate's place.", ["model"]
)

# At each queue. A remote step's has the `model` label `remote/<step>`.
QUEUE_SECONDS = _duration("queue", "How long the oldest rows of each batch waited.", "model")
QUEUED_ROWS = Gauge("ensemble_queued_rows", "Rows waiting for a pass.", ["model"])
ELEMENTS = Counter("ensemble_batched_positions_total", "Positions along padded sizes, in all.", ["model"])
PADDING = Counter(
    "ensemble_padding_positions_total", "Positions that this queue added as padding.", ["model"]
)

# Where a model runs.
BATCH_ROWS = Histogram("ensemble_batch_rows", "Rows in each forward pass.", "model", _ROWS)
MAX_BATCH_ROWS = Gauge("ensemble_max_batch_rows", "The most rows that a pass may have.", ["model"])
PASS_SECONDS = _duration("pass", "Time of each forward pass.", "model")
BUSY_SECONDS = Counter(
    "ensemble_busy_seconds_total", "Time in passes, per instance; its rate is utilisation.", ["model"]
)
WORKER_RESTARTS = Counter("ensemble_worker_restarts_total", "Workers that this pod has replaced.", ["model"])
GPU_MEMORY = Gauge("ensemble_gpu_memory_bytes", "GPU memory that torch holds in this process.", ["device"])


def clear() -> None:
    """Drop every series, and what its function refers to, where the process outlives its pods."""
    BYTES_IN_FLIGHT.set_function(lambda: 0)
    for metric in globals().values():
        if isinstance(metric, Counter | Gauge | Histogram) and metric is not BYTES_IN_FLIGHT:
            metric.clear()
