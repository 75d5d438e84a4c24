"""Real pods, on the cluster that hack/test-cluster starts or is told to use."""

import os
import secrets
from pathlib import Path

import pytest

from tests.cluster.space import Space, images
from tests.kubectl import CHART, eventually


@pytest.fixture(scope="session")
def system():
    """The operator's namespace, with the chart installed."""
    if "TEST_KUBECONFIG" not in os.environ:
        pytest.fail("run these tests with `make test-cluster`")
    system = Space(os.environ["TEST_KUBECONFIG"]).within("ensemble-system")
    # Python models need no framework, so most tests do not wait for the large image.
    values = [*images(runtime=os.environ["TEST_IMAGE"]), "--set=autoscaling.pollInterval=2s"]
    system.helm(
        "install", "ensemble-operator", CHART, "--wait", *values, "--set=autoscaling.scaleDownDelay=8s"
    )
    yield system
    system.helm("uninstall", "ensemble-operator")
    system("delete", "namespace", system.namespace, "--wait=false")


@pytest.fixture
def space(system):
    space = system.within(f"test-{secrets.token_hex(3)}")
    yield space
    # pytest shows these only if the test failed.
    print(space("get", "ens,pods,events", "-o", "wide"))
    print(system("logs", "--selector=app.kubernetes.io/name=ensemble-operator", "--tail=40"))
    space("delete", "namespace", space.namespace, "--wait=false", "--ignore-not-found")


@pytest.fixture
def runtime_image():
    if built := os.environ.get("TEST_RUNTIME_BUILT"):
        assert eventually(lambda: Path(built).exists() and Path(built).read_text(), 1200) == "yes\n"
    return os.environ["TEST_RUNTIME_IMAGE"]
