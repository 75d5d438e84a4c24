"""A namespace of the cluster, with a client pod in it: requests take the path that a user's do."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from tests.kubectl import LABEL, Kubectl, eventually
from tests.serving import python_model

_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def images(runtime):
    options = []
    for value, image in (("image", os.environ["TEST_IMAGE"]), ("runtimeImage", runtime)):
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


class Space(Kubectl):
    def serve(self, item):
        """Apply, wait as a user would, and give the revision that serves."""
        self.apply(item)
        name = item["metadata"]["name"]
        self("wait", "--for=condition=Ready", f"ens/{name}", "--timeout=180s")
        return self.get("ens", name)["status"]["servingRevision"]

    def pods(self, model=None):
        return self.get("pods", f"--selector={LABEL}/model{f'={model}' if model else ''}")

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
        return "exec", "--stdin", "client", "--", "python", "-c", code, *map(str, arguments)

    def python(self, code, stdin=""):
        """Run in the client pod, and give what it prints."""
        return self(*self._python(code), stdin=stdin)

    @contextlib.contextmanager
    def load(self, service, callers, pause):
        """Constant requests while the block runs. Afterwards the dict counts each distinct outcome."""
        script = Path(__file__).with_name("callers.py").read_text()
        command = self.command(*self._python(script, service, callers, pause))
        outcomes = {}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "started\n"
            yield outcomes
            outcomes.update(json.loads(process.communicate()[0]))
