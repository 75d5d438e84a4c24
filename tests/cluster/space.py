"""A namespace of the cluster, with a client pod in it: requests take the path that a user's do."""

import contextlib
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.kubectl import LABEL, Kubectl, ensemble, eventually
from tests.serving import python_model

# A model with these fields never starts, and costs nothing meanwhile.
NO_IMAGE = {
    "image": "localhost/absent:1",
    "podTemplate": {"spec": {"containers": [{"name": "server", "imagePullPolicy": "Never"}]}},
}
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def images(runtime, slim=None):
    options = []
    for value, image in (("image", slim or os.environ["TEST_IMAGE"]), ("runtimeImage", runtime)):
        repository, _, tag = image.rpartition(":")
        options.append(f"--set-string={value}.repository={repository},{value}.tag={tag}")
    return options


def model(name, returns="x", first="", **fields):
    """A Python model from x to y, a number a row, that runs `first` as it loads."""
    code = f"{first}\ndef predict(x):\n    return {returns}\n"
    small = {"requests": {"cpu": "10m"}, "limits": {"memory": "256Mi"}}
    return python_model(
        name, code, {"x": "FP32 batch"}, {"y": "FP32 batch"}, **{"resources": small, **fields}
    )


def opposites(name, factor, changes=None, **spec):
    """A quorum whose mean for x = 1 is 101 only if both members answer, and both are of one revision."""
    models = [model("up", f"x * {factor}"), model("down", f"202 - x * {factor}", **(changes or {}))]
    return ensemble(name, models=models, combine={"method": "mean", "minMembers": 1}, **spec)


class Call(NamedTuple):
    outcome: str
    kind: str  # of its connection
    start: float
    seconds: float


class Outcomes(Counter):
    """How often each distinct outcome came, with a record of each call."""

    calls: list[Call]


class Space(Kubectl):
    def serve(self, item):
        """Apply, wait as a user would, and give the revision that serves."""
        self.apply(item)
        name = item["metadata"]["name"]
        self("wait", "--for=condition=Ready", f"ens/{name}", "--timeout=180s")
        return self.get("ens", name)["status"]["servingRevision"]

    def pods(self, model=None):
        return self.get("pods", f"--selector={LABEL}/model{f'={model}' if model else ''}")

    def pods_of(self, revision):
        return self.get("pods", f"--selector={LABEL}/revision={revision}")

    def lives(self, model=None):
        """Changes if one of these pods is replaced or restarted."""
        return {
            p["metadata"]["uid"]: p["status"]["containerStatuses"][0]["restartCount"]
            for p in self.pods(model)
        }

    def start_client(self):
        container = {
            "name": "client",
            "image": os.environ["TEST_IMAGE"],
            "command": ["sleep", "900"],
            "resources": {"requests": {"cpu": "100m"}, "limits": {"memory": "256Mi"}},
            "securityContext": _RESTRICTED,
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        eventually(lambda: self.get("serviceaccounts"))
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec})

    def _python(self, code, *arguments):
        self("wait", "--for=condition=Ready", "pod/client", "--timeout=120s")
        # -E ignores the image's PYTHONUNBUFFERED, with which `print` drops the rest of a partial write.
        return "exec", "--stdin", "client", "--", "python", "-E", "-c", code, *map(str, arguments)

    def python(self, code, stdin=""):
        """Run in the client pod, and give what it prints."""
        return self(*self._python(code), stdin=stdin)

    @contextlib.contextmanager
    def load(self, service, callers, pause, proxy=None, grpc=False):
        """Constant requests while the block runs. Afterwards the `Outcomes` are filled in.

        They come from the client pod, or from this machine if they go through a `proxy`.
        """
        script = Path(__file__).with_name("callers.py").read_text()
        address = proxy or f"{service}:8000"
        url = f"http://{address}/v2/models/{service}/infer"
        arguments = (script, url, str(callers), str(pause), f"{service}:8001" if grpc else "")
        command = [sys.executable, "-c", *arguments] if proxy else self.command(*self._python(*arguments))
        outcomes = Outcomes()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "started\n"
            yield outcomes
            outcomes.calls = [Call(*record) for record in json.loads(process.communicate()[0])]
            outcomes.update(call.outcome for call in outcomes.calls)
