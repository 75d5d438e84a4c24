"""What a router with a quorum shows the operator when its last member arrives."""

import asyncio

import numpy as np
import pytest
from prometheus_client import generate_latest

from ensemble_operator.measuring import Reading
from ensemble_runtime.errors import LoadError
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.server.http import routes as http
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import config_of, pods_of
from tests.control_plane import free_port
from tests.link.pair import until
from tests.serving import python_model, service

CODE = "def predict(x):\n    return x"


def shows_whole(name):
    lines = generate_latest().decode().splitlines()  # other tests' routers have been in this process too
    own = [line for line in lines if line.startswith("process_") or f'model="{name}"' in line]
    return Reading.parse("\n".join(own), 0).whole


@pytest.mark.parametrize(("width", "called"), [(2, False), (3, False), (3, True)])
async def test_a_late_misfit_ends_a_router_without_callers_and_is_never_shown_as_whole(width, called, caplog):
    name, port, shape = f"late-{width}-{called:d}", free_port(), f"FP32 batch {width}"
    models = [
        python_model("early", CODE, colocateWith="router"),
        python_model("late", f"def predict(x):\n    return x[:, [0] * {width}]", outputs={"y": shape}),
    ]
    parsed = parse_service(service({"models": models, "combine": {"method": "mean", "minMembers": 1}}, name))
    configs = [config_of(parsed, pod, lambda _: [f"127.0.0.1:{port}"]) for pod in pods_of(parsed)]
    member, router = (Pod(c.model_copy(update={"host": "127.0.0.1", "port": port})) for c in configs)
    loading, routing = tasks = [asyncio.create_task(pod.run()) for pod in (member, router)]
    try:
        await until(lambda: router.ready and member.ready)
        assert not shows_whole(name)
        if called:
            with router.admission.admit({}, name) as ticket:
                ticket.begin(request := Request({"x": np.ones((1, 2), np.float32)}, {}))
                await router.endpoint(name).infer(request)
        async with http.listening(member):
            if width == 2:
                await until(lambda: shows_whole(name))
            elif called:
                await until(lambda: "serving on without" in caplog.text)
                assert router.ready and not routing.done() and not shows_whole(name)
            else:
                await until(routing.done)
                assert routing.exception().subgroup(LoadError) and not shows_whole(name)
    finally:
        loading.cancel()
        routing.cancel()
        await asyncio.wait(tasks)
