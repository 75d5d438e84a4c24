"""Drive a cluster as a user does, with kubectl and Helm and an explicit kubeconfig."""

import json
import subprocess
import time

from tests.tools import ROOT, program

CHART = ROOT / "charts/ensemble-operator"
LABEL = "ensembleserving.io"


class RefusedError(Exception):
    pass


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(done.stderr + done.stdout)
    return done.stdout


def eventually(check, seconds=30):
    """The first true value of `check()`. A failed assertion in it counts as not yet."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            found = check()
            assert found, f"still {found!r} after {seconds} s"
            return found
        except (AssertionError, LookupError):
            if time.monotonic() > deadline:
                raise
        time.sleep(pause := min(pause * 1.5, 0.5))


def ensemble(name, **spec):
    return {
        "apiVersion": f"{LABEL}/v1alpha1",
        "kind": "EnsembleService",
        "metadata": {"name": name},
        "spec": spec,
    }


def conditions(item):
    return {condition["type"]: condition for condition in item["status"].get("conditions", [])}


class Kubectl:
    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig, self.namespace = kubeconfig, namespace

    def command(self, *arguments, tool="kubectl"):
        return [program(tool), f"--kubeconfig={self.kubeconfig}", f"--namespace={self.namespace}", *arguments]

    def __call__(self, *arguments, stdin=None):
        return run(*self.command(*arguments), stdin=stdin)

    def helm(self, *arguments):
        return run(*self.command(*arguments, tool="helm"))

    def apply(self, item, *options):
        return self("apply", "-f", "-", *options, stdin=json.dumps(item))

    def get(self, *arguments):
        found = json.loads(self("get", *arguments, "-o", "json"))
        return found.get("items", found)

    def within(self, namespace):
        """A new namespace that admits only `restricted` pods."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}
        )
        return type(self)(self.kubeconfig, namespace)

    def status_when(self, name, reason, seconds=30):
        """The status, once it describes the newest spec and `Ready` has this reason."""

        def check():
            item = self.get("ens", name)
            assert item["status"]["observedGeneration"] == item["metadata"]["generation"], item["status"]
            assert conditions(item)["Ready"]["reason"] == reason, item["status"]
            return {**item["status"], **conditions(item)}

        return eventually(check, seconds)
