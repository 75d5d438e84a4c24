"""The HTTP port: who may call, which route answers, and how an error is told.

Most inference requests never come here: see `fast_path.py`.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeAlias

import orjson
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from ensemble_runtime.errors import LoadError, NotFoundError, UnavailableError, as_serving_error
from ensemble_runtime.link import upgrade
from ensemble_runtime.protocol import rest
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server import demand
from ensemble_runtime.server.http import connection, infer, openapi
from ensemble_runtime.server.http.access import Access
from ensemble_runtime.server.http.fast_path import FastPath
from ensemble_runtime.server.http.page.routes import Page
from ensemble_runtime.server.http.paths import error_codec_of, target_of
from ensemble_runtime.server.metadata import describe, scrape
from ensemble_runtime.server.metadata.statistics import statistics
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.spec.sleep import DEMAND_PATH, LONGEST_WAIT_SECONDS, OFFER_BYTES, OFFER_PATH
from ensemble_runtime.spec.split import EVIDENCE_PATH

Reply: TypeAlias = Awaitable[web.StreamResponse]

_BACKLOG = 4096
_MONITORING_CONNECTION_SECONDS = 30  # each carries one request, and a silent one must not stay for ever
_MODEL_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/[^/]+)?")
_V1_MODEL_PATH = re.compile(r"/v1/models/(?P<name>[^/:]+)")


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, headers=rest.JSON_HEADERS)


@contextlib.asynccontextmanager
async def listening(pod: Pod) -> AsyncIterator[None]:
    """Leaving closes the port. Connections that are open stay so, and finish their requests."""
    config = pod.config
    access = Access(config.host)
    fast_path = partial(FastPath, pod, access)
    server = connection.Server(_Routes(pod, access).handle, pod.admission, fast_path)
    loop = asyncio.get_running_loop()
    try:
        if config.listener is None:
            port = await loop.create_server(
                server, config.host, config.port, reuse_port=config.local, backlog=_BACKLOG
            )
        else:
            listener = socket.socket(fileno=config.listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as asyncio does for its own
            port = await loop.create_server(server, sock=listener, backlog=_BACKLOG)
    except OSError as error:
        raise LoadError(f"cannot listen on port {config.port}: {error.strerror}") from None
    with contextlib.closing(port):
        yield


@contextlib.asynccontextmanager
async def monitoring(pod: Pod, number: int) -> AsyncIterator[None]:
    """A port for probes and metrics alone. No model can be called on it, so it may be open to more peers."""
    config = pod.config
    server = web.Server(_Routes(pod, Access(config.host)).handle_monitoring, access_log=None)
    loop = asyncio.get_running_loop()

    def connected() -> web.RequestHandler:
        handler = server()
        loop.call_later(_MONITORING_CONNECTION_SECONDS, handler.force_close)
        return handler

    try:
        port = await loop.create_server(connected, config.host, number)
    except OSError as error:
        raise LoadError(f"cannot listen on port {number} for probes and metrics: {error.strerror}") from None
    with contextlib.closing(port):
        yield


class _Routes:
    def __init__(self, pod: Pod, access: Access) -> None:
        self._pod = pod
        self._access = access
        # All of these answer GET. The open ones need no key.
        self._monitoring: dict[str, Callable[[web.BaseRequest], Reply]] = {
            "/v2/health/live": self._live,
            "/v2/health/ready": self._ready,
            "/v2/health/started": self._started,
            "/metrics": self._metrics,
        }
        self._open = dict(self._monitoring)
        if pod.config.sleep:
            self._monitoring |= {DEMAND_PATH: self._demand, OFFER_PATH: self._offer}
        self._monitoring[EVIDENCE_PATH] = self._evidence
        self._guarded: dict[str, Callable[[web.BaseRequest], Reply]] = {
            "/v2": self._server_metadata,
            "/v1/models": self._v1_models,
            "/openapi.json": self._openapi,
            upgrade.PATH: self._link,
        }
        if pod.config.spec:
            page = Page(pod, pod.config.spec)
            self._open |= page.open
            self._guarded |= page.guarded
        self._describe: dict[str, Callable[[Endpoint], object]] = {
            "": lambda endpoint: describe.model_metadata(endpoint, pod),
            "/config": describe.model_config,
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path.rstrip("/") or "/"
        # A stream is asked for as a single answer is.
        is_stream = path.startswith("/v2/models/") and path.endswith("/infer_stream")
        target = target_of(path.removesuffix("_stream") if is_stream else path)
        try:
            if target and request.method == "POST":
                with self._pod.admission.admit(request.headers, target.model) as ticket:
                    self._access.check_caller(request.headers)
                    compute = infer.infer_stream if is_stream else infer.infer
                    response = await compute(self._pod, ticket, target, request)
            else:
                response = await self._route(request, path, computes=target is not None)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            codec = target.codec if target else error_codec_of(path)
            status, body, headers = infer.failure(as_serving_error(error), codec)
            response = web.Response(status=status, body=body, headers=headers)
        if self._pod.admission.draining:
            response.force_close()  # so that a kept-alive client moves to another replica
        return response

    async def handle_monitoring(self, request: web.BaseRequest) -> web.StreamResponse:
        if handler := self._monitoring.get(request.path):
            response = _wrong_method(request, "GET") or await handler(request)
        else:
            error = f"this port has only probes and /metrics; call models on port {self._pod.config.port}"
            response = json_response({"error": error}, 404)
        response.force_close()
        return response

    async def _route(self, request: web.BaseRequest, path: str, computes: bool) -> web.StreamResponse:
        self._access.check_caller(request.headers)
        if path not in self._open:
            self._pod.keys.check(request.headers.get("Authorization"))
        if path == "/" and "text/html" not in request.headers.get("Accept", ""):
            # KServe's v1 client asks here whether the server lives. A browser gets the page.
            return _wrong_method(request, "GET") or self._root()
        if handler := self._open.get(path) or self._guarded.get(path):
            return _wrong_method(request, "GET") or await handler(request)
        if path == "/v2/repository/index":
            return _wrong_method(request, "POST") or json_response(describe.index(self._pod))
        if computes and (refusal := _wrong_method(request, "POST")):
            return refusal
        if match := _V1_MODEL_PATH.fullmatch(path):
            endpoint = self._pod.endpoint(match["name"])
            return _wrong_method(request, "GET") or json_response(describe.v1_model(endpoint.name, self._pod))
        if match := _MODEL_PATH.fullmatch(path):
            name, version, action = match["name"], match["version"], match["action"] or ""
            if action == "/ready":
                return _wrong_method(request, "GET") or self._model_ready(name, version)
            if action == "/stats" or (path == "/v2/models/stats" and name not in self._pod.names):
                return _wrong_method(request, "GET") or json_response(
                    await statistics(self._pod, name if action else "", version)
                )
            if action in self._describe:
                endpoint = self._pod.endpoint(name, version)
                return _wrong_method(request, "GET") or json_response(self._describe[action](endpoint))
        raise NotFoundError(
            f"nothing is at {path!r:.200}; POST to /predict or /v2/models/{self._pod.names[0]}/infer"
        )

    async def _live(self, _: web.BaseRequest) -> web.StreamResponse:
        return json_response({"live": True})

    async def _ready(self, _: web.BaseRequest) -> web.StreamResponse:
        ready = self._pod.ready
        return json_response({"live": True, "ready": ready}, 200 if ready else 503)

    async def _started(self, _: web.BaseRequest) -> web.StreamResponse:
        """A router's startup probe, which shows the operator that it could be admitted."""
        started = self._pod.started.is_set()
        return json_response({"started": started}, 200 if started else 503)

    def _root(self) -> web.Response:
        """Load balancers check `/` by default, and GKE's sends requests to any pod that passes."""
        is_held_back = self._pod.config.admitted and not self._pod.ready
        return json_response({"status": "alive"}, 503 if is_held_back else 200)

    def _model_ready(self, name: str, version: str | None) -> web.Response:
        try:
            self._pod.endpoint(name, version)
        except UnavailableError:
            return json_response({"name": name, "ready": False}, 503)
        return json_response({"name": name, "ready": True})

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = encode(await scrape.everything(self._pod))
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _demand(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            wait = min(LONGEST_WAIT_SECONDS, float(request.query.get("wait", 0)))
        except ValueError:
            return json_response({"error": "`wait` must be a number of seconds"}, 400)
        report = await demand.report(self._pod.sleeps, request.query.get("after"), max(wait, 0))
        return json_response(report.model_dump())

    async def _offer(self, request: web.BaseRequest) -> web.StreamResponse:
        for sleep in self._pod.sleeps:
            if sleep.name == request.query.get("pod") and 0 < len(offer := sleep.offer()) <= OFFER_BYTES:
                return web.Response(body=offer, content_type="text/plain")
        return json_response({"error": "there is no offer to store for that pod"}, 404)

    async def _evidence(self, _: web.BaseRequest) -> web.StreamResponse:
        if step := self._pod.splitter.step:
            return web.Response(text=step.evidence().dumps(), content_type="application/json")
        return json_response({"error": "this pod splits no traffic with a canary"}, 404)

    async def _server_metadata(self, _: web.BaseRequest) -> web.StreamResponse:
        return json_response(describe.server_metadata())

    async def _v1_models(self, _: web.BaseRequest) -> web.StreamResponse:
        return json_response(describe.v1_models(self._pod))

    async def _openapi(self, _: web.BaseRequest) -> web.StreamResponse:
        return json_response(openapi.document(self._pod))

    async def _link(self, request: web.BaseRequest) -> web.StreamResponse:
        # A router takes links only as a candidate. Once it is admitted, any caller may reach this port.
        if self._pod.link_server is None or (self._pod.config.spec and self._pod.admitted.is_set()):
            raise UnavailableError("this pod has no loaded model to link to")
        return await self._pod.link_server.serve(request)


def _wrong_method(request: web.BaseRequest, method: str) -> web.Response | None:
    if request.method == method or (request.method, method) == ("HEAD", "GET"):
        return None
    response = json_response({"error": f"use {method} here, not {request.method}"}, 405)
    response.headers["Allow"] = method
    return response
