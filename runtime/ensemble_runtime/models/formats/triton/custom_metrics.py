"""A model's own metrics, which appear at its pod's `/metrics`."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import REGISTRY
from prometheus_client import Metric as Samples
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Metric:
    def __init__(self, buckets: Sequence[float]) -> None:
        self.bounds = [*buckets, float("inf")]
        self.counts = [0] * len(self.bounds)
        self._value = 0.0  # of a histogram, the sum
        self._lock = threading.Lock()

    def value(self) -> float:
        return self._value

    def set(self, value: float) -> None:
        self._value = float(value)

    def increment(self, value: float) -> None:
        with self._lock:
            self._value += float(value)

    def observe(self, value: float) -> None:
        with self._lock:
            self._value += float(value)
            self.counts[bisect.bisect_left(self.bounds, value)] += 1


class _Family(Collector):
    """prometheus_client's own classes would not do: they fix the names of labels, and rename counters."""

    def __init__(self, name: str, description: str, kind: str) -> None:
        self.metrics: dict[frozenset[tuple[str, str]], Metric] = {}  # by labels
        self._name = name
        self._description = description
        self._kind = kind

    def collect(self) -> Iterator[Samples]:
        name = self._name
        samples = Samples(name, self._description, self._kind)
        for labels, metric in self.metrics.copy().items():
            if self._kind != MetricFamily.HISTOGRAM:
                samples.add_sample(name, dict(labels), metric.value())
                continue
            totals = list(itertools.accumulate(metric.counts))
            for bound, total in zip(metric.bounds, totals, strict=True):
                samples.add_sample(f"{name}_bucket", dict(labels, le=floatToGoString(bound)), total)  # type: ignore[no-untyped-call]
            samples.add_sample(f"{name}_count", dict(labels), totals[-1])
            samples.add_sample(f"{name}_sum", dict(labels), metric.value())
        yield samples


_families: dict[str, _Family] = {}


class MetricFamily:
    """As in Triton, instances and models that use the same name and labels share one value."""

    COUNTER = "unknown"  # a Prometheus counter's name must end in _total, and dashboards know the model's own
    GAUGE = "gauge"
    HISTOGRAM = "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if name not in _families:
            family = _Family(name, description, kind)
            REGISTRY.register(family)
            _families[name] = family
        self._metrics = _families[name].metrics

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] = ()) -> Metric:
        key = frozenset((name, str(value)) for name, value in (labels or {}).items())
        return self._metrics.setdefault(key, Metric(buckets))
