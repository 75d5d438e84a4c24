"""The page's routes. A browser cannot send a key when it navigates, so the shell is open and the same for
every service; all that it shows comes from the two routes that demand one."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import orjson
from aiohttp import web

from ensemble_runtime.protocol.explanations import EXPLAIN
from ensemble_runtime.server.http.page.canary import canary_figures
from ensemble_runtime.server.http.page.example import example_record
from ensemble_runtime.server.http.page.inputs import field_of
from ensemble_runtime.server.http.page.layout import cards_of
from ensemble_runtime.server.http.page.live import Live
from ensemble_runtime.server.metadata.outline import Box, outline
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.spec.service import Spec

Routes: TypeAlias = dict[str, Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STYLES = ("page", "graph", "canary", "form", "answer")
_SCRIPTS = ("dom", "arrows", "graph", "canary", "pixels", "field", "curl", "answer", "form", "page")


class Page:
    def __init__(self, pod: Pod, spec: Spec) -> None:
        self._pod = pod
        self._boxes = outline(spec)
        self._cards = cards_of(self._boxes)
        self._live = Live(pod, self._boxes)
        self.open: Routes = {"/": self._shell}
        self.guarded: Routes = {"/page/service": self._service, "/page/live": self._figures}

    async def _shell(self, _: web.BaseRequest) -> web.StreamResponse:
        html, policy = _assembled()
        headers = _HEADERS | {"Content-Security-Policy": policy}
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def _service(self, _: web.BaseRequest) -> web.StreamResponse:
        pod = self._pod
        return _json(
            {
                "name": pod.config.service,
                "boxes": [asdict(box) | {"summary": _summary(box)} for box in self._boxes],
                "cards": self._cards,
                "models": [self._model(name) for name in pod.names if name in pod.endpoints],
                "needsKey": pod.keys.required,
                **self._state(),
            }
        )

    def _model(self, name: str) -> dict[str, Any]:
        """The ensemble, or a model that is exposed."""
        endpoint = self._pod.endpoints[name]
        signature = endpoint.signature
        return {
            "name": name,
            "path": "predict" if name == self._pod.config.service else f"predict/{name}",
            "hasSteps": len(endpoint.plan.nodes) > 1 and all(t.name != EXPLAIN for t in signature.outputs),
            "explains": endpoint.explains,
            "inputs": [field_of(tensor) for tensor in signature.inputs],
            "outputs": [{"name": tensor.name, "type": str(tensor)} for tensor in signature.outputs],
            "json": example_record(signature),
        }

    async def _figures(self, _: web.BaseRequest) -> web.StreamResponse:
        canary = canary_figures(self._pod.splitter.step)
        return _json(await self._live.now() | self._state() | {"canary": canary})

    def _state(self) -> dict[str, Any]:
        """When this changes, the page asks for the service again."""
        return {"revision": self._pod.config.revision, "ready": self._pod.started.is_set()}


def _summary(box: Box) -> str:
    """Its detail, less the condition, which the card of a stage shows."""
    return box.detail.replace(f", {box.condition}", "") if box.condition else box.detail


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json", headers=_HEADERS)


@cache
def _assembled() -> tuple[str, str]:
    """One document, and a policy under which nothing but its own style and script can run or load."""

    def read(name: str) -> str:
        return (files(__package__) / name).read_text("utf-8")

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style = "\n".join(read(f"{name}.css") for name in _STYLES)
    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    html = read("page.html").replace("/*style*/", style).replace("/*script*/", script)
    return html, (
        f"default-src 'none'; style-src {source(style)}; script-src {source(script)}; connect-src 'self'; "
        "img-src data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
