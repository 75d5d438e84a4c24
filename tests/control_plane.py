"""A real API server and etcd on loopback, and the operator as a process with the chart's rights.

No controller manager or kubelet runs, so whoever uses this says which Deployments are ready.
"""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys

import httpx
import yaml

from tests.kubectl import CHART, Kubectl, eventually, run
from tests.tools import program

OPERATOR = "system:serviceaccount:default:ensemble-operator"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "users": [OPERATOR], "verbs": ["create", "update", "patch", "delete"]},
    ],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _process(command, log, **options):
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def answers(client, url):
    with contextlib.suppress(httpx.TransportError):
        return client.get(url).status_code == 200


class ControlPlane:
    def __init__(self, folder, port, token):
        self.folder, self.url, self.certificate = (
            folder,
            f"https://127.0.0.1:{port}",
            folder / "apiserver.crt",
        )
        self.tls = ssl.create_default_context(cafile=self.certificate)
        self.http = httpx.Client(
            base_url=self.url, verify=self.tls, headers={"Authorization": f"Bearer {token}"}, timeout=60
        )
        self.kubectl = Kubectl(self.kubeconfig(token))

    def kubeconfig(self, token, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"{secrets.token_hex(4)}.conf"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def install(self):
        self.kubectl.helm("install", "ensemble-operator", CHART)
        self.kubectl("wait", "--for=condition=Established", "crd/ensembleservices.ensembleserving.io")

    @contextlib.contextmanager
    def operator(self, *options, url=None, account="ensemble-operator"):
        """Run the operator with the arguments and the service account that the chart gave its Deployment."""
        container = self.kubectl.get("deployment", account)["spec"]["template"]["spec"]["containers"][0]
        token, port = self.kubectl("create", "token", account).strip(), free_port()
        command = [sys.executable, *container["command"][1:], *container["args"], *options]
        environment = {**os.environ, "KUBECONFIG": str(self.kubeconfig(token, url))}
        log = self.folder / "operator.log"
        with _process([*command, "--host=127.0.0.1", f"--port={port}"], log, env=environment) as child:
            child.url = f"http://127.0.0.1:{port}"
            eventually(lambda: answers(self.http, f"{child.url}/healthz") or child.poll() is not None, 60)
            assert child.poll() is None, log.read_text()
            yield child

    def writes(self, namespace=None):
        """Every write that the operator has tried, the Lease aside, from the API server's audit log."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        found = [(entry["verb"], entry["objectRef"]) for entry in map(json.loads, lines)]
        return [
            (verb, to["resource"], to.get("name"))
            for verb, to in found
            if namespace in (None, to["namespace"])
        ]


@contextlib.contextmanager
def control_plane(folder):
    etcd, peers, port, token = free_port(), free_port(), free_port(), secrets.token_hex(16)
    etcd_url = f"http://127.0.0.1:{etcd}"
    storage = [program("etcd"), "--unsafe-no-fsync", f"--listen-peer-urls=http://127.0.0.1:{peers}"]
    storage += [f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"]
    server = [
        program("kube-apiserver"),
        *(f"--etcd-servers={etcd_url}", "--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=."),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
        ),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        *(
            "--service-account-issuer=https://kubernetes.default.svc",
            "--disable-admission-plugins=ServiceAccount",
        ),
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        *("--audit-policy-file=audit.yaml", "--audit-log-path=audit.log"),
    ]
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "audit.yaml").write_text(yaml.safe_dump(_AUDIT_POLICY))
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    with (
        _process(storage, folder / "etcd.log", cwd=folder),
        _process(server, folder / "apiserver.log", cwd=folder),
    ):
        eventually((folder / "apiserver.key").exists)  # written after the certificate
        plane = ControlPlane(folder, port, token)
        with plane.http:
            eventually(lambda: answers(plane.http, "/readyz"), 120)
            eventually(lambda: answers(plane.http, "/api/v1/namespaces/default"))
            yield plane
