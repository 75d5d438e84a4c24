"""Write a service's children, and turn what the API server refuses into a fault for the status."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from ensemble_operator import faults
from ensemble_operator.api import Api, ApiError
from ensemble_operator.drift import Mutations, repaired, with_marks
from ensemble_operator.faults import FaultError
from ensemble_operator.objects import (
    ADMITTED_ANNOTATION,
    KINDS,
    SPLIT_ANNOTATION,
    Key,
    Object,
    Workload,
    condition_of,
    controller_of,
    identity,
    reference_to,
)
from ensemble_operator.observed import Observed
from ensemble_operator.rollout import RolloutPlan

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._mutations: dict[Key, Mutations] = {}

    def forget(self, key: Key) -> None:
        self._mutations.pop(key, None)

    async def write_all(
        self, observed: Observed, plan: RolloutPlan, upkeep: Callable[[], list[Object]]
    ) -> FaultError | None:
        """Stop at the first write that is refused, and then write only what `upkeep` gives."""
        failure = None
        tried: set[tuple[str, str]] = set()
        try:
            for pod, split in plan.splits:  # first, so that nothing can hold up a rollback
                with _as_fault(observed.ensemble, pod):
                    await self._api.annotate(pod, {SPLIT_ANNOTATION: split})
            for child in plan.wanted:
                tried.add(identity(child))
                await self.write(observed, child)
            for pod in plan.to_tell:
                with _as_fault(observed.ensemble, pod):
                    await self._api.annotate(pod, {ADMITTED_ANNOTATION: Workload.of(pod).revision})
        except FaultError as error:
            failure = error
            for child in upkeep():
                if identity(child) not in tried:
                    tried.add(identity(child))
                    with contextlib.suppress(FaultError):  # the status has room for the first only
                        await self.write(observed, child)
        self._mutations.setdefault(Key.of(observed.ensemble), Mutations()).keep_only(tried)
        return failure

    async def delete_all(self, ensemble: Object, children: list[Object]) -> FaultError | None:
        """Try each of them, and give the first refusal."""
        failure = None
        for child in children:
            try:
                with _as_fault(ensemble, child):
                    await self._api.delete(child)
                    _log("deleted", child)
            except FaultError as error:
                failure = failure or error
        return failure

    async def create(self, ensemble: Object, wanted: Object) -> Object | None:
        """Gives the object if it is new. Creating, unlike applying, cannot take over someone else's."""
        namespace = Key.of(ensemble).namespace
        kind = wanted["kind"]
        name = wanted["metadata"]["name"]
        owner = {**reference_to(ensemble), "controller": True, "blockOwnerDeletion": True}
        metadata = {**wanted["metadata"], "namespace": namespace, "ownerReferences": [owner]}
        try:
            stored = await self._api.create({**wanted, "metadata": metadata})
            _log("created", stored)
            return stored
        except ApiError as error:
            if error.status != 409 or not (live := await self._api.get(KINDS[kind], namespace, name)):
                raise
        holder = controller_of(live)
        if holder.get("uid") == owner["uid"]:  # too new for the cache, or it lost the label that we list by
            marked = with_marks(live["metadata"], {"labels": metadata["labels"]})
            if marked != live["metadata"]:
                await self._api.replace({**live, "metadata": marked})
            return None
        if (holder.get("kind"), holder.get("name")) == (owner["kind"], owner["name"]):
            message = f"{kind} {name} is left from a deleted service of this name, and will be collected"
            raise FaultError(faults.AWAITING_CLEANUP, message, stalled=False)
        message = f"{kind} {name} exists and is not this service's; remove it, or rename the service"
        raise FaultError(faults.NAME_CONFLICT, message)

    async def write(self, observed: Observed, wanted: Object) -> None:
        mutations = self._mutations.setdefault(Key.of(observed.ensemble), Mutations())
        live = observed.children.get(identity(wanted))
        with _as_fault(observed.ensemble, wanted):
            if live is None:
                if stored := await self.create(observed.ensemble, wanted):
                    mutations.note(stored, wanted)
            elif "deletionTimestamp" in live["metadata"] or mutations.explain(live, wanted):
                return
            elif repair := repaired(live, wanted):
                mutations.note(await self._api.replace(repair), wanted)
                _log("updated", live)


@contextlib.contextmanager
def _as_fault(ensemble: Object, child: Object) -> Iterator[None]:
    """Report a failed write in the status, unless it only lost a race. A temporary one keeps its cause."""
    name = f"{child['kind']} {child['metadata']['name']}"
    try:
        yield
    except (ApiError, TimeoutError) as error:
        status = error.status if isinstance(error, ApiError) else 504
        if status in (400, 403, 413, 422):
            raise FaultError(faults.REJECTED, f"the API server refused {name}: {error}") from None
        if status < 500:
            raise
        # Keep the first message: later ones may vary, and a changed status would trigger a retry at once.
        start = f"cannot write {name}: "
        said = condition_of(ensemble, "Ready").get("message", "")
        message = said if said.startswith(start) else start + (str(error) or "no answer in time")
        raise FaultError(faults.WRITE_FAILED, message, stalled=False) from error


def _log(action: str, child: Object) -> None:
    log.info("%s %s %s/%s", action, child["kind"], child["metadata"]["namespace"], child["metadata"]["name"])
