"""What one process serves: its models, the links to other pods, and the graph, nested as placement says."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiohttp

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.batching.sizes import limited
from ensemble_runtime.batching.waking import WakingBatcher
from ensemble_runtime.batching.whole_requests import WholeRequestBatcher
from ensemble_runtime.canary.host import CandidateGraph
from ensemble_runtime.canary.splitter import Splitter
from ensemble_runtime.errors import LoadError, NotFoundError, UnavailableError, listed
from ensemble_runtime.graph.plan import plan_graph
from ensemble_runtime.graph.remote import reach
from ensemble_runtime.link import frames
from ensemble_runtime.link.discovery import Discovery
from ensemble_runtime.link.pool import LinkedModel, Pool
from ensemble_runtime.link.server import LinkServer
from ensemble_runtime.link.sleep import Sleep
from ensemble_runtime.observability import metrics
from ensemble_runtime.protocol.rest import VERSION
from ensemble_runtime.requests.admission import Admission
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.servable import Servable
from ensemble_runtime.server import demand
from ensemble_runtime.server.gate import until_admitted
from ensemble_runtime.server.workers import Workers
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.model import Batching
from ensemble_runtime.spec.placement import LINK_PROTOCOL, PodConfig
from ensemble_runtime.spec.service import Spec
from ensemble_runtime.spec.step import Step
from ensemble_runtime.spec.wiring import optional_models, steps_of

if TYPE_CHECKING:
    from ensemble_runtime.models.running.runner import Runner

log = logging.getLogger(__name__)

# How long a link outlives its last valid key. Each kubelet takes a minute or two to update a Secret.
KEY_GRACE_SECONDS = 180
LOCAL_KEY_GRACE_SECONDS = 4


class Pod:
    def __init__(self, config: PodConfig, stand_ins: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.config = config
        self._stand_ins = stand_ins
        self.keys = Keys(config.keys)
        self.timeout = seconds((config.spec or Spec()).timeout)
        spec = config.spec
        self._alone = [m.name for m in spec.models if m.expose] if spec else [m.name for m in config.models]
        self.names = [config.service, *self._alone] if spec and spec.has_graph else self._alone
        self.aliases = spec.aliases if spec else {}
        self.admission = Admission(self.keys, self.names, self.aliases)
        self.endpoints: dict[str, Endpoint] = {}
        self.splitter = Splitter(config, self.endpoints, self.keys, self.timeout)
        self.link_server: LinkServer | Workers | None = None  # in a model pod, or a canary's candidate
        self.notes: dict[str, str] = {}  # why each of these models is not batched, though it might have been
        self.pools: list[Pool] = []
        self.sleeps: list[Sleep] = []  # one for each pool
        self.started = asyncio.Event()  # it can answer, and counts as able to from then on
        self.admitted = asyncio.Event()  # never cleared, so that a lost file takes no router out of service
        if not config.admitted:
            self.admitted.set()
        self.stopping = asyncio.Event()  # set when it begins to drain
        self._models: dict[str, Batcher] = {}
        self._remotes: dict[str, Batcher] = {}  # by step
        self.runners: dict[str, Runner] = {}  # of the models that are loaded here
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        if isinstance(self.link_server, Workers) and not self.link_server.addresses:
            return False
        return self.started.is_set() and self.admitted.is_set() and not self.admission.draining

    @property
    def loaded_models(self) -> set[str]:
        """Those that are loaded here, or of which a replica has been met, even if it has gone since."""
        return {*self._models, *(name for pool in self.pools for name in pool.offers)}

    @property
    def reached_remotes(self) -> set[str]:
        return set(self._remotes)

    def endpoint(self, name: str, version: str | None = None) -> Endpoint:
        if self.aliases.get(name, name) not in self.names or version not in (None, "", VERSION):
            # Triton's wording, which its clients match on.
            asked = f"{name!r:.80}" + (f" version {version!r:.20}" if version else "")
            raise NotFoundError(f"Request for unknown model: {asked}; this server has {listed(self.names)}")
        if name not in self.endpoints:
            if isinstance(self.link_server, Workers):
                raise UnavailableError(f"model {name!r} has several workers; call it through the router")
            raise UnavailableError(f"model {name!r} is not ready: {self._waiting_for()}")
        return self.endpoints[name]

    async def run(self) -> None:
        """Load, link and assemble, and keep the links up. It is cancelled, or raises a LoadError."""
        if self.config.models and not self.config.spec:
            from ensemble_runtime.models.sharing import shares_of  # which a router does without

            shares = await shares_of(self.config)
            if len(shares) > 1:
                self.link_server = Workers(shares)
                return await self.link_server.run(self.started.set)
            self.config = shares[0][0]
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # below any server's, so none is stale
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
            asyncio.TaskGroup() as group,
        ):
            if self.config.admitted:
                group.create_task(self._await_admission(Path(self.config.admitted)))
            self._link(group)
            for step in self.config.spec.steps if self.config.spec else ():
                if step.remote:
                    group.create_task(self._reach(session, step))
            await self._load()
            while True:
                self._changed.clear()
                try:
                    self._assemble()
                except LoadError as error:
                    # Ending is how a new revision shows that it is broken, and so far costs nobody anything.
                    if not (self.started.is_set() and self.admission.has_had_requests):
                        raise
                    metrics.WHOLE.labels(self.config.service).set(0)
                    log.error("serving on without a model that has arrived and does not fit: %s", error)
                await self._changed.wait()

    async def finalize(self) -> None:
        """Let the models clean up, once the last request has been answered."""
        for endpoint in self.endpoints.values():
            for auditor in endpoint.plan.audits.values():
                auditor.close()
        for runner in self.runners.values():
            if runner.finalize:
                await runner.finalize()

    def close(self) -> None:
        """End the models' threads and let go of their memory, where the process outlives the pod."""
        while self.runners:
            self.runners.popitem()[1].close()
        self._models.clear()
        self.endpoints.clear()

    def _link(self, group: asyncio.TaskGroup) -> None:
        config = self.config
        discoveries = [
            Discovery(config.service, link, self.keys, self._changed.set, config.local)
            for link in config.links
        ]
        if config.sleep:
            group.create_task(demand.follow(Path(config.sleep), discoveries, self._changed.set))
        for discovery in discoveries:
            self.pools.append(discovery.pool)
            self.sleeps.append(discovery.sleep)
            group.create_task(discovery.run())

    async def _await_admission(self, folder: Path) -> None:
        await until_admitted(folder, self.config.revision)
        self.admitted.set()
        await self.splitter.run(folder)

    async def _load(self) -> None:
        config = self.config
        if not config.models:
            return
        from ensemble_runtime.models.load import load_models  # which a router with no model does without

        runners = await load_models(config, self._stand_ins)
        self.notes |= {name: runner.note for name, runner in runners.items() if runner.note}
        self.runners |= runners
        for model in config.models:
            runner = runners[model.name]
            if runner.whole_requests:  # a router sends each by itself, so they first meet in this queue
                policy = _policy(model.batching, is_second_queue=False)
                batcher: Batcher = WholeRequestBatcher(model.name, runner, policy, runner.whole_requests)
            else:
                policy = _policy(model.batching, is_second_queue=not config.spec)
                timeout = self.timeout if config.spec else math.inf  # which only the router knows
                policy = limited(policy, runner.signature, runner.measured, timeout)
                batcher = Batcher(model.name, runner, policy)
            self._models[model.name] = batcher
            if config.spec:
                metrics.REPLICAS.labels(model.name).set(1)
        if not config.spec:
            offers = {
                name: frames.Offer(
                    digest=runner.digest,
                    signature=self._models[name].signature,
                    max_rows=runner.max_rows,
                    instances=runner.max_in_flight,
                    calls_per_pass=runner.max_rows if runner.whole_requests else 1,
                    measured=runner.measured,
                )
                for name, runner in runners.items()
            }
            hello = frames.Hello(LINK_PROTOCOL, config.service, config.revision, offers, self.notes)
            self._take_links(hello, self._models)

    def _take_links(self, hello: frames.Hello, models: Mapping[str, Servable]) -> None:
        grace = LOCAL_KEY_GRACE_SECONDS if self.config.local else KEY_GRACE_SECONDS
        self.link_server = LinkServer(hello, models, self.admission, self.keys, key_grace_seconds=grace)

    def _stand_as_candidate(self) -> None:
        """Until it is admitted, a router that knows its whole signature takes a canary's share over links."""
        is_whole = all(endpoint.plan.whole for endpoint in self.endpoints.values())
        if is_whole and not (self.admitted.is_set() or self.link_server):
            graph = CandidateGraph(self.config, self.endpoints, self.timeout)
            hello = graph.hello()
            self._take_links(hello, dict.fromkeys(hello.offers, graph))

    async def _reach(self, session: aiohttp.ClientSession, step: Step) -> None:
        assert step.remote
        model = await reach(session, step.remote)
        self._remotes[step.name] = Batcher(f"remote/{step.name}", model, Policy())
        self._changed.set()

    def _assemble(self) -> None:
        """Make the endpoints from the models at hand; again whenever one appears or its artifact changes."""
        spec, models = self.config.spec, dict(self._models)
        batching = {model.name: model.batching for model in spec.models} if spec else {}
        for pool, sleep in zip(self.pools, self.sleeps, strict=True):
            if pool.mismatch and not pool.offers:
                raise LoadError(pool.mismatch)
            self.notes |= pool.notes
            pool.optional = optional_models(steps_of(spec)) if spec else set()
            for name, offer in pool.offers.items():
                policy = _policy(batching[name], is_second_queue=False)
                policy = limited(policy, offer.signature, offer.measured, self.timeout)
                if sleep.notice:
                    models[name] = WakingBatcher(name, LinkedModel(name, pool), policy, sleep)
                else:
                    models[name] = Batcher(name, LinkedModel(name, pool), policy, linked=True)
        # On a laptop every member is about to arrive, and a first answer without one would only confuse.
        if self.config.local and models.keys() < batching.keys():
            return
        for name in self._alone:
            if name in models:
                self._publish(name, [Step(name=name, model=name)], {}, {name: models[name]})
        if spec and spec.has_graph:
            steps = steps_of(spec)
            by_step = {step.name: models[step.model] for step in steps if step.model in models}
            self._publish(self.config.service, steps, spec.outputs, by_step | self._remotes)
        elif spec:
            metrics.WHOLE.labels(self.config.service).set(models.keys() >= batching.keys())
        if self.endpoints.keys() >= set(self.names):
            self.started.set()
            self._stand_as_candidate()

    def _publish(
        self, name: str, steps: list[Step], outputs: Mapping[str, str], models: Mapping[str, Batcher]
    ) -> None:
        if plan := plan_graph(steps, outputs, models):
            explains = self.config.local or bool(self.config.spec and self.config.spec.explain)
            for own in (name, *(alias for alias, target in self.aliases.items() if target == name)):
                self.endpoints[own] = Endpoint(own, plan, self.config.revision, self.timeout, explains)
            if self.config.spec and name == self.config.service:
                # The operator waits for this before it moves traffic to a graph with a quorum.
                metrics.WHOLE.labels(name).set(plan.whole)

    def _waiting_for(self) -> str:
        spec = self.config.spec
        have = self.loaded_models
        names = [
            model.name for model in (spec.models if spec else self.config.models) if model.name not in have
        ]
        names += [
            s.remote.model for s in (spec.steps if spec else ()) if s.remote and s.name not in self._remotes
        ]
        return f"waiting for {listed(names)}"


def _policy(batching: Batching, is_second_queue: bool) -> Policy:
    """A model's pod does not wait for more rows, because the router has done that already."""
    delay = 0.0 if is_second_queue else seconds(batching.max_queue_delay)
    return Policy(delay, tuple(batching.preferred_batch_sizes), batching.max_queued_rows, is_second_queue)
