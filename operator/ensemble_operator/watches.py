"""kopf watches the services and their children; each event only puts the service's key on the queue."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import kopf

from ensemble_operator.api import TRANSIENT, Api
from ensemble_operator.objects import CHILDREN, ENSEMBLE, POD, SERVICE_LABEL, Key

log = logging.getLogger(__name__)


class Watches:
    def __init__(self, changed: Callable[[Key], None], namespaces: Sequence[str], silence: float) -> None:
        """A watch that says nothing for `silence` seconds is opened again. No namespaces means all."""
        self._changed = changed
        self._namespaces = namespaces
        self._silence = silence
        self._versions: dict[Key, str] = {}  # as last heard from the watch
        self._behind: dict[Key, str | None] = {}
        self.alive = True

    async def run(self) -> None:
        """Returns on SIGTERM, which kopf handles, and raises if a watch fails for good."""
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True  # it would need rights to CRDs and namespaces
        settings.posting.enabled = False
        settings.watching.inactivity_timeout = self._silence
        settings.watching.connect_timeout = 10
        settings.watching.chunk_size = 200
        settings.queueing.idle_timeout = 0.2  # kopf keeps a task and the last event for each object
        kopf.on.login(registry=registry)(_login)
        kopf.on.event(ENSEMBLE.api_version, ENSEMBLE.plural, registry=registry)(self._on_service)
        for kind in (*CHILDREN, POD):
            kopf.on.event(kind.api_version, kind.plural, registry=registry)(self._on_child)
            settings.watching.label_selectors[kind.api_version, kind.plural] = SERVICE_LABEL
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
        )

    async def listed(self, api: Api) -> dict[Key, str]:
        """Each service's resource version, from the API server and not from the watch."""
        everywhere: Sequence[str | None] = self._namespaces or [None]
        items = [item for namespace in everywhere for item in await api.metadata(ENSEMBLE, namespace)]
        return {Key.of(item): item["metadata"]["resourceVersion"] for item in items}

    async def audit(self, api: Api) -> None:
        """The watch is dead if it has still said nothing of a change that the last audit saw."""
        while True:
            await asyncio.sleep(1.5 * self._silence)  # long enough for a silent watch to be opened again
            try:
                listed = await self.listed(api)
            except TRANSIENT as error:  # restarting would not bring the API server back
                log.warning("could not check the watch: %r", error)
                continue
            heard = self._versions.get
            behind = {key: heard(key) for key, version in listed.items() if version != heard(key)}
            self.alive = not behind.items() & self._behind.items()
            self._behind = behind
            for key in behind:
                self._changed(key)

    async def _on_service(self, event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        key = Key(metadata["namespace"], metadata["name"])
        if event["type"] == "DELETED":
            self._versions.pop(key, None)
        else:
            self._versions[key] = metadata["resourceVersion"]
        self._changed(key)

    async def _on_child(self, event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        key = Key(metadata["namespace"], metadata.get("labels", {}).get(SERVICE_LABEL, ""))
        if key in self._versions:  # else its own event is still to come, or it is gone
            self._changed(key)


async def _login(settings: kopf.OperatorSettings, **_: Any) -> kopf.ConnectionInfo | None:
    login = kopf.login_with_kubeconfig if os.environ.get("KUBECONFIG") else kopf.login_with_service_account
    return login(settings=settings)
