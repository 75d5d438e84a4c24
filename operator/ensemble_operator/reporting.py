"""Publish a service's status: on the resource, as an Event at each transition, and as metrics."""

import contextlib
import logging

from ensemble_operator import metrics
from ensemble_operator.api import TRANSIENT, Api, timestamp
from ensemble_operator.objects import EVENT, MANAGER, Key, Object, reference_to
from ensemble_operator.status import event_of

log = logging.getLogger(__name__)


async def report(api: Api, ensemble: Object, status: Object) -> None:
    key = Key.of(ensemble)
    for condition in status["conditions"]:
        metrics.CONDITION.labels(*key, condition["type"]).set(condition["status"] == "True")
    if status == ensemble.get("status"):
        return
    await api.set_status(ensemble, status)
    if event := event_of(ensemble, status):
        log.info("%s/%s: %s: %r", *key, event["reason"], event["message"])
        now = timestamp()
        event.update(involvedObject={**reference_to(ensemble), "namespace": key.namespace}, count=1)
        event.update(source={"component": MANAGER}, firstTimestamp=now, lastTimestamp=now)
        with contextlib.suppress(*TRANSIENT):  # the status says the same, so an event may be lost
            metadata = {"namespace": key.namespace, "generateName": f"{key.name}-"}
            await api.create(EVENT.object(metadata, **event))


def forget(key: Key) -> None:
    metrics.CONDITION.remove_by_labels({"service_namespace": key.namespace, "service_name": key.name})
