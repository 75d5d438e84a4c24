"""The page's routes. A browser cannot send a key when it navigates, so the shell is open and the same for
every service; all that it shows comes from the two routes that demand one."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import orjson
from aiohttp import web

from ensemble_runtime.server.http.page import example
from ensemble_runtime.server.http.page.live import Live
from ensemble_runtime.server.metadata.outline import outline
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.service import Spec

Routes: TypeAlias = dict[str, Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Page:
    def __init__(self, pod: Pod, spec: Spec) -> None:
        self._pod, self._boxes = pod, outline(spec)
        self._live = Live(pod, self._boxes)
        self.open: Routes = {"/": self._shell}
        self.guarded: Routes = {"/page/service": self._service, "/page/live": self._figures}

    async def _shell(self, _: web.BaseRequest) -> web.StreamResponse:
        html, policy = _assembled()
        headers = _HEADERS | {"Content-Security-Policy": policy}
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def _service(self, _: web.BaseRequest) -> web.StreamResponse:
        pod = self._pod
        described: dict[str, Any] = {"name": pod.config.service, "boxes": self._boxes, **self._state()}
        if endpoint := pod.endpoints.get(pod.names[0]):  # the ensemble, if there is one
            described["model"] = endpoint.name
            signature = endpoint.signature
            described["inputs"] = [_input(tensor) for tensor in signature.inputs]
            described["outputs"] = [_output(tensor) for tensor in signature.outputs]
            described["curl"] = example.curl(signature, pod.keys.required)
        return _json(described)

    async def _figures(self, _: web.BaseRequest) -> web.StreamResponse:
        return _json({"boxes": await self._live.figures(), **self._state()})

    def _state(self) -> dict[str, Any]:
        """When this changes, the page asks for the service again."""
        return {
            "revision": self._pod.config.revision,
            "ready": self._pod.names[0] in self._pod.endpoints,
        }


def _input(tensor: TensorType) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "type": str(tensor),
        "datatype": tensor.datatype,
        "shape": example.example_shape(tensor),
        "data": example.example_data(tensor),
        "bytes": example.example_bytes(tensor),
        "lists": example.has_text_lists(tensor) and not example.example_file(tensor),
        "file": example.example_file(tensor) is not None,
    }


def _output(tensor: TensorType) -> dict[str, Any]:
    last = tensor.shape[-1] if tensor.shape else None
    return {
        "name": tensor.name,
        "type": str(tensor),
        "labels": tensor.labels,
        "last": last,
        "json": tensor.is_json,
    }


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json", headers=_HEADERS)


@cache
def _assembled() -> tuple[str, str]:
    """One document, and a policy under which nothing but its own style and script can run or load."""

    def read(name: str) -> str:
        return (files(__package__) / name).read_text("utf-8")

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "".join(map(read, ("graph.js", "form.js", "page.js")))
    html = read("page.html").replace("/*style*/", style).replace("/*script*/", script)
    return html, (
        f"default-src 'none'; style-src {source(style)}; script-src {source(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
